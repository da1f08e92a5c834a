# Attention's scores, for 32 heads of 128 over 1024 tokens.
name: matmul-scores
dtype: bf16
inputs:
  a: [32, 1024, 128]
  b: [32, 1024, 128]
ops:
  y: matmul(a, b.T)
