# f32 operands at tf32 precision. On Hopper, b is first copied to its transpose.
name: matmul-tf32-nn
dtype: f32
inputs:
  a: [2048, 3072]
  b: [3072, 4096]
ops:
  y: matmul(a, b, precision=tf32)
