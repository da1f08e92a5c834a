"""The Plan's data, its file, checkpoints and offline refit."""
