# The start of a Llama-3-8B layer. The add and the norm are one launch, and Q, K and V another.
name: llama3-8b-qkv
dtype: bf16
dims:
  tokens: [1, 16, 128, 1024, 4096]
  hidden: 4096
  kv: 1024
  layer: 0
inputs:
  x: [tokens, hidden]
  residual: [tokens, hidden]
weights:
  norm: {shape: [hidden], from: "model.layers.{layer}.input_layernorm.weight"}
  wq: {shape: [hidden, hidden], from: "model.layers.{layer}.self_attn.q_proj.weight"}
  wk: {shape: [kv, hidden], from: "model.layers.{layer}.self_attn.k_proj.weight"}
  wv: {shape: [kv, hidden], from: "model.layers.{layer}.self_attn.v_proj.weight"}
ops:
  s: x + residual
  n: rms_norm(s, norm, eps=1e-5)
  q: linear(n, wq)
  k: linear(n, wk)
  v: linear(n, wv)
outputs: [s, q, k, v]
