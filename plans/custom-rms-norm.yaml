# A tunable RMS norm in CUDA C++.
name: custom-rms-norm
dtype: bf16
dims:
  tokens: [1, 128, 4096]
  hidden: 4096
inputs:
  x: [tokens, hidden]
weights:
  gamma: [hidden]
kernels:
  my_norm:
    source: ../kernels/examples/rms_norm.cu
    function: rms_norm
    inputs: {x: [tokens, hidden], gamma: [hidden]}
    output: [tokens, hidden]
    arguments: [out, x, gamma, tokens, {f32: 1e-5}]
    defines: {HIDDEN: hidden}
    tune: {THREADS: [256, 128, 512], ROWS: [1, 2]}
    constraints:
      - hidden % 8 == 0
      - hidden <= THREADS * 64  # the row must fit in registers
    grid: [cdiv(tokens, ROWS)]
    block: [THREADS, ROWS]
    reference: rms_norm(x, gamma, eps=1e-5)
ops:
  y: my_norm(x, gamma)
