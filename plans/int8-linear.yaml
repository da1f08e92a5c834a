# An int8 projection, whose sums are exact.
name: int8-linear
dtype: i32
dims:
  tokens: [32, 128, 1024, 4096]
  hidden: 4096
  channels: 6144
inputs:
  x: {shape: [tokens, hidden], dtype: i8}
weights:
  w: {shape: [channels, hidden], dtype: i8}
ops:
  y: linear(x, w)
