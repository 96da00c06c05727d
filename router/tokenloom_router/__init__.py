"""The router: it owns every request, and drives the shards one step at a time. It imports no torch."""
