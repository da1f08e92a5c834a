# Quantised weights that are decoded in registers, alone and as a pair, and one that is expanded first.
dtype: bf16
dims: {tokens: [16]}
inputs: {x: [tokens, 256]}
weights:
  gate: {shape: [512, 256], quantize: int4}
  up: {shape: [512, 256], quantize: int4}
  down: {shape: [256, 512], quantize: int4, group: 64}
  last: {shape: [256, 128], quantize: int8}
ops:
  h: silu(linear(x, gate)) * linear(x, up)
  y: linear(h, down) @ last
