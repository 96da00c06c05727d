"""What the `launcher` commands do. Only `convert` and `verify` import torch."""
