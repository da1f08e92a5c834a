# An FP8 projection with a scale for each 128 elements of a token, and for each 128 by 128 block of the weight.
name: fp8-block-linear
dtype: bf16
dims:
  tokens: [16, 128, 1024, 4096]
inputs:
  x: {shape: [tokens, 4096], dtype: fp8_e4m3}
  x_scale: {shape: [tokens, 32], dtype: f32}
weights:
  w: {shape: [6144, 4096], dtype: fp8_e4m3}
  w_scale: {shape: [48, 32], dtype: f32}
ops:
  y: scaled_linear(x, w, x_scale, w_scale)
