"""Checking a plan's results against a reference."""
