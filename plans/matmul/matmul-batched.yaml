# A batch of mid-size products.
name: matmul-batched
dtype: f16
inputs:
  a: [16, 512, 1024]
  b: [16, 1024, 768]
ops:
  y: matmul(a, b)
