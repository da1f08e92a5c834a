"""Compiling, loading and launching a user's own kernel from Python."""
