"""What the `launcher` commands do. Only the `convert` subprocess imports torch."""
