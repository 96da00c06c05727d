"""One thin adapter for each protocol. All build the same request and read the same updates."""
