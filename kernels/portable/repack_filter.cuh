// Copies FILTERS filters from PyTorch's order into the tiled matrix [columns / 64][ROWS][64], zero elsewhere.
//
// A thread gathers RUN columns. Neighbouring threads take the other taps of the same channels, so that
// a block reads whole lines of w and its scattered loads hit in L1.
#pragma once
#include "common/overlap.cuh"
#include "common/vector.cuh"

DEVICE void repack_filter(const Element* w, Element* packed) {
  allow_next_kernel();
  constexpr u32 RUNS = 64 / RUN, TILES = Columns::COLUMNS / 64, TAP_TILES = TILES / PACKED_TAPS;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, filter = index / (RUNS * TILES);
  const u32 place = index / RUNS % TILES, tile = place % PACKED_TAPS * TAP_TILES + place / PACKED_TAPS;
  const u32 column = index % RUNS * RUN;
  await_previous_kernel();
  if (filter >= ROWS) return;

  Element elements[RUN] = {};
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    const int element = Columns::element(tile * 64 + column, i);
    if (element >= 0 && filter < FILTERS) elements[i] = w[filter * Columns::CHANNELS * Columns::TAPS + element];
  }
  Vector<Element, RUN> run;
#pragma unroll
  for (int i = 0; i < RUN; i++) run.put(i, elements[i]);
  run.write(packed + (u64(tile) * ROWS + filter) * 64 + column);
}
