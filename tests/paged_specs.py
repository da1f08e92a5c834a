"""A small decoder, and a spec whose state moves on with each call."""

import yaml

DECODER = """
name: decoder
dtype: bf16
device_sizes: true
dims: {tokens: [4, 96], sequences: [1, 4], pages: 12, layers: 3, hidden: 256, size: 64, vocabulary: 512}
inputs:
  input_ids: {shape: [tokens], dtype: i64}
  position_ids: {shape: [tokens], dtype: i64}
  carried: {shape: [tokens], dtype: i32}
  previous_ids: {shape: [4], dtype: i64}
  ends: {shape: [sequences], dtype: i32}
  lengths: {shape: [sequences], dtype: i32}
  page_table: {shape: [sequences, 32], dtype: i32}
  logit_rows: {shape: [sequences], dtype: i32}
  temperature: {shape: [sequences], dtype: f32}
  top_k: {shape: [sequences], dtype: i32}
  top_p: {shape: [sequences], dtype: f32}
  seeds: {shape: [sequences], dtype: i64}
weights: {words: [vocabulary, hidden], head: [vocabulary, hidden], final: [hidden]}
ops:
  carried_ids: embedding(clamp(carried, min=0), previous_ids[:, None])
  x: embedding(where(carried < 0, input_ids, carried_ids[:, 0]), words)
  layer:
    repeat: layers
    weights: {g: [hidden], wq: [hidden, hidden], wk: [128, hidden], wv: [128, hidden], wo: [hidden, hidden]}
    state: {cache: [pages, 2, 64, 2, size]}
    ops:
      n: rms_norm(x, g)
      q: reshape(linear(n, wq), [tokens, 4, size])
      k: reshape(linear(n, wk), [tokens, 2, size])
      v: reshape(linear(n, wv), [tokens, 2, size])
      turned_q: rope(q, position_ids)
      turned_k: rope(k, position_ids)
      a: >-
        attention(turned_q, turned_k, v, causal=True, ends=ends, cache=cache, lengths=lengths,
        page_table=page_table)
      x: x + linear(reshape(a, [tokens, hidden]), wo)
  last: rms_norm(embedding(logit_rows, x), final)
  logits: cast(linear(last, head), f32)
  next_ids: sample(logits, temperature, top_k, top_p, seeds)
outputs: [next_ids, logits]
"""

# The order of its calls shows in its state.
RUNNING = """
name: running
dtype: f32
dims: {rows: [4, 64]}
inputs: {step: [256], x: [rows, 256]}
weights: {gain: [256]}
state: {total: [256]}
ops:
  total: 0.5 * total + step
  y: x + gain * total
"""


def document(text, **dims):
    parsed = yaml.safe_load(text)
    return parsed | {"dims": parsed["dims"] | dims}
