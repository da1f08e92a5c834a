# A projection the size of Llama-3-8B's last. It takes bf16 weights, and holds them in 4 bits.
name: int4-linear
dtype: bf16
dims:
  tokens: [1, 16, 64, 1024]
  inner: 14336
  hidden: 4096
inputs:
  x: [tokens, inner]
weights:
  w: {shape: [hidden, inner], quantize: int4, group: 128}
ops:
  y: linear(x, w)
