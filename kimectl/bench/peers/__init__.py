"""The libraries that plans are timed against."""
