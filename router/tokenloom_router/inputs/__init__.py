"""From the kinds of prompt to token ids."""
