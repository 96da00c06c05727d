"""Continuous batching over a paged KV pool. It imports no torch, asyncio or gRPC."""
