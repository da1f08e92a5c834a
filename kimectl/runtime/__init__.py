"""Loading, calling and refitting a plan with the caller's arrays. `core` does the work on the GPU."""
