# An FP8 projection the size of Llama-3-8B's QKV. Each token and each output channel has a scale.
name: fp8-linear
dtype: bf16
dims:
  tokens: [1, 16, 128, 1024, 4096]
  hidden: 4096
  channels: 6144
inputs:
  x: {shape: [tokens, hidden], dtype: fp8_e4m3}
  x_scale: {shape: [tokens, 1], dtype: f32}
weights:
  w: {shape: [channels, hidden], dtype: fp8_e4m3}
  w_scale: {shape: [channels], dtype: f32}
ops:
  y: linear(x, w) * x_scale * w_scale
