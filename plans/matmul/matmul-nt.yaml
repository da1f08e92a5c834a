# The second operand is transposed.
name: matmul-nt
dtype: bf16
inputs:
  a: [2048, 3072]
  b: [4096, 3072]
ops:
  y: matmul(a, b.T)
