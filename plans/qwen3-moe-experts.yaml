# The gated experts of a Qwen3-30B-A3B layer. x is sorted by expert, and `ends` says where each one's rows stop.
name: qwen3-moe-experts
dtype: bf16
dims:
  rows: [128, 2048, 32768]
  experts: 128
  hidden: 2048
  inner: 768
inputs:
  x: [rows, hidden]
  ends: {shape: [experts], dtype: i32}
weights:
  gate: [experts, inner, hidden]
  up: [experts, inner, hidden]
  down: [experts, hidden, inner]
ops:
  h: silu(grouped_linear(x, gate, ends)) * grouped_linear(x, up, ends)
  y: grouped_linear(h, down, ends)
