"""Stubs generated from proto/tokenloom_common/wire by `make stubs`."""
