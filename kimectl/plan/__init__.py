"""A plan's data and its file."""
