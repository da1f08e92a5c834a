# A scaled residual in PTX. PTX has no macros, so tuning chooses only the launch.
name: custom-scaled-add
dtype: bf16
dims:
  tokens: [16, 4096]
  hidden: 4096
inputs:
  x: [tokens, hidden]
  branch: [tokens, hidden]
kernels:
  scaled_add:
    source: ../kernels/examples/scaled_add.ptx
    function: scaled_add
    inputs: {x: [tokens, hidden], y: [tokens, hidden]}
    output: [tokens, hidden]
    arguments: [out, x, y, {u64: tokens * hidden}, {f32: 0.22}]
    tune: {THREADS: [256, 1024], VECTORS: [1, 4]}  # vectors of 8 elements a thread
    grid: [cdiv(tokens * hidden, THREADS * VECTORS * 8)]
    block: THREADS
    reference: x + 0.22 * y
ops:
  y: scaled_add(x, branch)
