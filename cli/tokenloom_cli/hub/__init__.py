"""Finds a model or an adapter: in a folder, on the Hub or in object storage."""
