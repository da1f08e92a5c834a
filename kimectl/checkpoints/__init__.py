"""Finding a plan's weights in a checkpoint."""
