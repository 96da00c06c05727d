"""The triton backend: on a GPU, or under the interpreter if TRITON_INTERPRET is set."""
