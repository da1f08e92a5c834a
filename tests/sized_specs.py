"""Specs with `device_sizes: true`."""

# A small encoder: four inputs of three types, two bucketed dims, two outputs, and a repeated block.
ENCODER = """
name: encoder
dtype: f16
device_sizes: true
dims: {tokens: [32, 512], sequences: [4, 16], hidden: 128, layers: 4}
inputs:
  ids: {shape: [tokens], dtype: i64}
  keep: {shape: [tokens, 1], dtype: bool}
  skip: [tokens, hidden]
  ends: {shape: [sequences], dtype: i32}
weights:
  words: [100, hidden]
ops:
  x: where(keep, embedding(ids, words), skip)
  layer:
    repeat: layers
    weights:
      g: [hidden]
      up: [256, hidden]
      down: [hidden, 256]
    ops:
      n: rms_norm(x, g)
      h: gelu(linear(n, up))
      x: linear(h, down) + x
  states: x
  pooled: mean(x, ends=ends)
outputs: [states, pooled]
"""
# Each is one launch, whose rows of tiles follow `m`.
ROWS = {
    "linear": {
        "inputs": {"x": ["m", 320], "r": ["m", 384]},
        "weights": {"w": [384, 320]},
        "ops": {"y": "linear(x, w) + r"},
    },
    "siblings": {
        "inputs": {"x": ["m", 256]},
        "weights": {"a": [256, 256], "b": [128, 256]},
        "ops": {"q": "linear(x, a)", "k": "linear(x, b)"},
        "outputs": ["q", "k"],
    },
    "views": {
        "inputs": {"x": ["m", 3, 256], "r": ["m", 256]},
        "weights": {"w": [384, 192]},
        "ops": {"y": "linear(x[:, 1, 64:], w[128:256]) + r[:, 128:]"},
    },
}


def long_spec(layers):
    """Three launches a layer, with no word on `device_sizes`."""
    weights, ops = {}, {}
    for i in range(layers):
        weights |= {f"g{i}": [256], f"u{i}": [512, 256], f"d{i}": [256, 512]}
        ops[f"n{i}"] = f"rms_norm(x{i}, g{i})"
        ops[f"h{i}"] = f"gelu(linear(n{i}, u{i}))"
        ops[f"x{i + 1}"] = f"linear(h{i}, d{i}) / 4 + x{i}"
    return {
        "dtype": "bf16",
        "dims": {"t": [16, 1024]},
        "inputs": {"x0": ["t", 256]},
        "weights": weights,
        "ops": ops,
    }
