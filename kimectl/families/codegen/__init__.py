"""Writing the CUDA source of a task."""
