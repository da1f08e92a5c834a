"""Products and forward convolutions on every target, over CUTLASS's warp-level templates."""
