// What comes between the projections and attention over a cache, in one launch: the heads of heads.cuh, of which
// the queries are stored and the rest appended. A thread block has PASSES * HEADS_AT_ONCE heads of one token.
#pragma once
#include "attention/heads.cuh"
#include "common/overlap.cuh"

DEVICE void prepare(const Heads& heads, Element* queries, Element* cache, const NewTokens& tokens) {
  constexpr int ALL = HEADS + 2 * KV_HEADS, SHARES = ceil_div(ALL, PASSES * HEADS_AT_ONCE);
  const int row = blockIdx.x / SHARES, first = blockIdx.x % SHARES * PASSES * HEADS_AT_ONCE + threadIdx.x / HEAD_LANES;
  const auto kind_of = [](int head) { return head < HEADS ? QUERY : head < HEADS + KV_HEADS ? KEY : VALUE; };
  const auto among_its_kind = [](int head) { return head < HEADS ? head : (head - HEADS) % KV_HEADS; };
  allow_next_kernel();
  await_previous_kernel();
  if (row >= tokens.rows) return;

  Run runs[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int head = min(first + pass * HEADS_AT_ONCE, ALL - 1);
    runs[pass] = heads.read(kind_of(head), 0, among_its_kind(head), row);
  }
  const Slot slot = tokens.slot(row);
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int head = first + pass * HEADS_AT_ONCE;
    if (head >= ALL || run_column() >= SIZE) continue;
    if (head < HEADS) runs[pass].write(queries + (i64(row) * HEADS + head) * SIZE + run_column());
    else if (slot.page >= 0) runs[pass].write(cache + slot.index(kind_of(head) == VALUE) + among_its_kind(head) * SIZE + run_column());
  }
}
