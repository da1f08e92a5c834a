# 96 short launches, which show what a call costs the host.
name: deep-mlp
dtype: bf16
dims: {tokens: [16, 1024], hidden: 256, inner: 512, layers: 32}
inputs:
  x: [tokens, hidden]
ops:
  layer:
    repeat: layers
    weights:
      gain: [hidden]
      up: [inner, hidden]
      down: [hidden, inner]
    ops:
      n: rms_norm(x, gain)
      h: gelu(linear(n, up))
      x: linear(h, down) / 4 + x
  y: x
