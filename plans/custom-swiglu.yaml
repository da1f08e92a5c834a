# The gating of a Llama feed-forward block, in CuTe. Each candidate takes seconds to compile, so there are two.
name: custom-swiglu
dtype: bf16
dims:
  tokens: [16, 1024]
  inner: 14336
inputs:
  gate: [tokens, inner]
  up: [tokens, inner]
kernels:
  swiglu:
    source: ../kernels/examples/swiglu.cu
    function: swiglu
    inputs: {gate: [tokens, inner], up: [tokens, inner]}
    output: [tokens, inner]
    arguments: [out, gate, up, tokens]
    defines: {COLUMNS: inner}
    tune: {TILE_ROWS: [2, 8]}
    constraints: [inner % 8 == 0]
    grid: [cdiv(tokens, TILE_ROWS), cdiv(inner, 1024)]
    block: 256
    reference: silu(gate) * up
ops:
  h: swiglu(gate, up)
