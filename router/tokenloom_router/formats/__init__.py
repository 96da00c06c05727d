"""Structured output: grammars, and the masks that hold a choice to them."""
