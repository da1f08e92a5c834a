# A projection, and then a kernel that adds it to the residual and normalises the sum, both in place.
name: custom-add-rms-norm
dtype: bf16
dims:
  tokens: [1, 128, 4096]
  hidden: 4096
inputs:
  x: [tokens, hidden]
  residual: [tokens, hidden]
weights:
  w: [hidden, hidden]
  gamma: [hidden]
kernels:
  add_norm:
    source: ../kernels/examples/add_rms_norm.cu
    function: add_rms_norm<T>
    types: {T: x}
    inputs: {x: [tokens, hidden], residual: [tokens, hidden], gamma: [hidden]}
    outputs:
      normed: {in_place: x}
      summed: {in_place: residual}
    arguments: [x, residual, gamma, {f32: 1e-5}]
    defines: {HIDDEN: hidden}
    tune: {THREADS: [256, 128, 512]}
    constraints:
      - hidden % 8 == 0
      - hidden <= THREADS * 64  # the row must fit in registers
    grid: [tokens]
    block: [THREADS]
    reference:
      summed: x + residual
      normed: rms_norm(summed, gamma, eps=1e-5)
ops:
  h: linear(x, w)
  # Nothing else reads h, so it is overwritten where it lies. The caller's residual is copied first.
  y, stream: add_norm(h, residual, gamma)
