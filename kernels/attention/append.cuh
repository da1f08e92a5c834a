// Writing packed new keys and values into a paged cache, as each sequence's last tokens.
// Needs Element, KV_HEADS, SIZE and RUN. Each thread moves RUN elements of a key and of its value.
//
// A token that has no sound place is left out. The attention that follows reports bad ends.
#pragma once
#include "attention/pages.cuh"
#include "common/overlap.cuh"
#include "common/vector.cuh"

struct Heads {
  const Element* data;
  i64 row_stride, head_stride;

  DEVICE Vector<Element, RUN> read(int row, int column) const {
    Vector<Element, RUN> run;
    run.read(data + row * row_stride + column / SIZE * head_stride + column % SIZE);
    return run;
  }
};

DEVICE void append(Element* cache, const Heads& k, const Heads& v, int rows, int sequences, const i32* ends, const i32* lengths,
                   const Pages& pages, Faults faults) {
  constexpr int COLUMNS = KV_HEADS * SIZE;
  allow_next_kernel();
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  const int row = index / COLUMNS, column = index % COLUMNS;
  await_previous_kernel();
  if (index / COLUMNS >= rows) return;

  const auto key = k.read(row, column), value = v.read(row, column);
  int sequence = 0;
  for (int past = sequences; sequence < past;) {
    const int middle = sequence + (past - sequence) / 2;
    if (ends[middle] <= row) sequence = middle + 1;
    else past = middle;
  }
  if (sequence == sequences) return;
  const int start = sequence ? ends[sequence - 1] : 0, stop = ends[sequence], length = lengths[sequence];
  if (start < 0 || stop > rows || !pages.allows(length, stop - start, faults)) return;
  const int token = length - (stop - row), page = pages.find(sequence, token, faults);
  if (page < 0) return;
  Element* const slot = cache + (i64(page) * 2 * PAGE + token % PAGE) * COLUMNS + column;
  key.write(slot), value.write(slot + i64(PAGE) * COLUMNS);
}
