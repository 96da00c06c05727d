"""`launcher bench`: load on a running server. docs/measuring.md describes it."""
