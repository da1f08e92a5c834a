"""Files written for nvcc, which mix host and device code: their device half, compiled through NVRTC."""
