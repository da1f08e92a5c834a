"""Models in other formats, as specs."""
