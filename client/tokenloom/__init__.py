"""Python stubs for Tokenloom's gRPC API, in `tokenloom.v1`."""
