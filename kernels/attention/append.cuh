// Writing packed new keys and values of any type into a paged cache. Needs Element and RUN.
// Each thread moves RUN elements of a key and of its value.
#pragma once
#include "attention/pages.cuh"
#include "common/overlap.cuh"
#include "common/vector.cuh"

DEVICE void append(Element* cache, const Strided<Element>& k, const Strided<Element>& v, const NewTokens& tokens) {
  constexpr int COLUMNS = KV_HEADS * SIZE;
  allow_next_kernel();
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  const int row = index / COLUMNS, column = index % COLUMNS;
  await_previous_kernel();
  if (index / COLUMNS >= tokens.rows) return;

  Vector<Element, RUN> key, value;
  key.read(k.row(0, column / SIZE, row) + column % SIZE), value.read(v.row(0, column / SIZE, row) + column % SIZE);
  if (const Slot slot = tokens.slot(row); slot.page >= 0)
    key.write(cache + slot.index(false) + column), value.write(cache + slot.index(true) + column);
}
