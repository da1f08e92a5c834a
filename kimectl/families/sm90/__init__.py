"""Products on Hopper's tensor cores."""
