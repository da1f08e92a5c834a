# f32 operands at tf32 precision, in the layout that Hopper reads in place.
name: matmul-tf32-nt
dtype: f32
inputs:
  a: [2048, 3072]
  b: [4096, 3072]
ops:
  y: matmul(a, b.T, precision=tf32)
