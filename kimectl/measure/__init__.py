"""Timing work on a GPU."""
