"""Finding each launch's fastest configuration."""
