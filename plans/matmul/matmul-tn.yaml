# The first operand is transposed.
name: matmul-tn
dtype: bf16
inputs:
  a: [3072, 2048]
  b: [3072, 4096]
ops:
  y: matmul(a.T, b)
