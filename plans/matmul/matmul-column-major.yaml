# The result is stored by columns.
name: matmul-column-major
dtype: bf16
inputs:
  a: [2048, 3072]
  b: [3072, 4096]
ops:
  y: matmul(a, b).T
