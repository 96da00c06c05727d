"""Tool calls: how a model writes them, and reading them from its text."""
