"""What the launcher, the router and the shards share. It imports no torch."""

VERSION = "0.1.0"  # Here, and not only in the package's metadata, so that a source tree runs without installing.
