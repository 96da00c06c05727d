"""What the launcher, the router and the shards share. It imports no torch."""
