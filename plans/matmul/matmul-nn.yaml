# Both operands lie as the product reads them.
name: matmul-nn
dtype: bf16
inputs:
  a: [2048, 3072]
  b: [3072, 4096]
ops:
  y: matmul(a, b)
