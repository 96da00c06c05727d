"""Model families, as descriptions of one transformer."""
