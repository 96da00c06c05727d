"""Long checks of a running server, each a `make` target. They print what they measure, and fail on a miss."""
