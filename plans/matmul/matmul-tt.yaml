# Both operands are transposed.
name: matmul-tt
dtype: bf16
inputs:
  a: [3072, 2048]
  b: [4096, 3072]
ops:
  y: matmul(a.T, b.T)
