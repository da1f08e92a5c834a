# Limits on the specs in plans/, for the static gate. See docs/gating.md.
- max_spill_bytes: 0
- plan: llama3-8b-mlp
  max_launches: 3
- plan: bert-ffn
  max_launches: 3
- plan: llama3-8b-qkv
  max_launches: 2
