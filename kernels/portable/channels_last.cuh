// A line over an input stored as [images][channels][pixels], transposed through shared memory.
//
// A block takes TILE_ROWS pixels, of one image or several, and TILE_COLUMNS channels. It reads runs of
// PIXEL_RUN pixels, a number that divides an image's, and writes runs of RUN channels.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

DEVICE void channels_last(const Element* x, u32 pixels, const Result& result, const Epilogue& epilogue) {
  allow_next_kernel();
  __shared__ Element tile[TILE_COLUMNS][TILE_ROWS + 1];  // the odd pitch spreads a row's runs over the banks
  const u32 across = ceil_div(result.columns, TILE_COLUMNS);
  const u32 first_row = blockIdx.x / across * TILE_ROWS, first_column = blockIdx.x % across * TILE_COLUMNS;

  // Threads past an edge read the last run again.
  constexpr u32 LANES = TILE_ROWS / PIXEL_RUN, LOADS = TILE_COLUMNS * LANES / THREADS;
  static_assert(THREADS % LANES == 0 && TILE_COLUMNS * LANES % THREADS == 0);
  const u32 along = threadIdx.x % LANES * PIXEL_RUN, source = min(first_row + along, u32(result.rows - PIXEL_RUN));
  const Element* const plane = x + i64(source / pixels) * result.columns * pixels + source % pixels;
  auto channel = [](int load) { return threadIdx.x / LANES + load * (THREADS / LANES); };
  await_previous_kernel();
  Vector<Element, PIXEL_RUN> runs[LOADS];
#pragma unroll
  for (int load = 0; load < LOADS; load++)
    runs[load].read(plane + i64(min(first_column + channel(load), u32(result.columns - 1))) * pixels);
#pragma unroll
  for (int load = 0; load < LOADS; load++)
#pragma unroll
    for (int i = 0; i < PIXEL_RUN; i++) tile[channel(load)][along + i] = runs[load][i];
  __syncthreads();

  constexpr u32 RUNS = TILE_COLUMNS / RUN;
  static_assert(TILE_ROWS * RUNS % THREADS == 0);
#pragma unroll
  for (u32 pass = 0; pass < TILE_ROWS * RUNS / THREADS; pass++) {
    const u32 item = pass * THREADS + threadIdx.x, down = item / RUNS, right = item % RUNS * RUN;
    const u32 row = first_row + down, column = first_column + right;
    if (row >= result.rows || column >= result.columns) continue;
    const auto operands = epilogue.load<RUN, true>(row, column, result.columns);
    Real values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) values[i] = Epilogue::apply(operands, i, widen(tile[right + i][down]));
    result.store(row, column, narrow_run<Output>(values));
  }
}
