# Bound by memory at 16 tokens, and by the power limit at the larger sizes.
name: square
dtype: bf16
dims:
  tokens: [16, 2048, 4096]
inputs:
  x: [tokens, 4096]
weights:
  w: [4096, 4096]
ops:
  y: linear(x, w)
