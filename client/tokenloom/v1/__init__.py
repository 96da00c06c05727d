"""Stubs generated from proto/tokenloom/v1 by `make stubs`."""
