"""`launcher verify`: checks a served model against transformers, and against itself."""
