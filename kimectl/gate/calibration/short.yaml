# So short that launch gaps and the placement of buffers show.
name: short
dtype: bf16
dims:
  tokens: [1, 128]
inputs:
  x: [tokens, 768]
weights:
  w: [3072, 768]
ops:
  y: linear(x, w)
