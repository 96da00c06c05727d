"""`launcher batch`: a file of requests in, a file of replies out. The output is the only stored state."""
