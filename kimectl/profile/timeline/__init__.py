"""`profile --timeline`: what each block and warp did, and when, as the kernels themselves record it."""
