"""Tells a gateway, such as llm-d, which blocks the prefix cache holds."""
