"""KServe's v2 gRPC protocol, as Triton's clients speak it."""
