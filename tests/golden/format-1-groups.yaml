# A stack of experts, a list of matrices, and a tf32 product.
dtype: bf16
dims: {rows: [256]}
inputs:
  x: [rows, 128]
  ends: {shape: [2], dtype: i32}
weights:
  gate: [2, 256, 128]
  up: [2, 256, 128]
  first: [128, 256]
  second: [64, 192]
  head: {shape: [64, 128], dtype: f32}
ops:
  h: silu(grouped_linear(x, gate, ends)) * grouped_linear(x, up, ends)
  z: cast(grouped_linear(h, [first, second], ends), f32)
  y: softmax(linear(z, head, precision=tf32) * 0.125)
