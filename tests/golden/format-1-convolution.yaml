# A stem in strips, a folded batch norm, both poolings, a 1x1 filter, and both gradients.
dtype: f16
dims: {batch: [8]}
inputs:
  image: {shape: [batch, 3, 32, 32], layout: nchw}
  dy: [batch, 8, 8, 64]
weights:
  stem: [64, 3, 7, 7]
  mean: [64]
  variance: [64]
  gamma: [64]
  beta: [64]
  wide: [64, 64, 3, 3]
  narrow: [64, 64, 1, 1]
ops:
  a: relu(batch_norm(conv2d(image, stem, stride=2, padding=3), mean, variance, gamma, beta))
  b: max_pool2d(a, 3, stride=2, padding=1)
  c: conv2d(conv2d(b, wide, padding=1), narrow) + b
  pooled: mean(c, axis=[1, 2])
  dx: conv2d_dgrad(dy, wide, padding=1)
  dw: conv2d_wgrad(b, dy, padding=1)
outputs: [pooled, dx, dw]
