// The place of each row's largest element: the first of equals, and the first NaN before any number.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"
#include "portable/across_row.cuh"

DEVICE void argmax(const Result& result, int rows, int columns, const Prologue& prologue, const Epilogue& epilogue) {
  allow_next_kernel();
  const int first_row = blockIdx.x * (THREADS / ROW_THREADS), own_row = first_row + threadIdx.x / ROW_THREADS;
  const int row = min(own_row, rows - 1);  // spare threads still take part in the barriers
  await_previous_kernel();
  if (first_row >= rows) return;

  const auto beats = [](Real a, Real b) { return exceeds(a, b) && b == b; };
  Real best = __uint_as_float(0xFF800000);
  u32 place = 0;
#pragma unroll 4
  for (u32 column = threadIdx.x % ROW_THREADS * RUN; column < u32(columns); column += ROW_THREADS * RUN) {
    const auto inputs = prologue.load<RUN, false>(row, column, columns);
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (const Real value = Prologue::apply(inputs, i); beats(value, best)) best = value, place = column + i;
  }
  const Real highest = across_row<0>(best, [](Real a, Real b) { return exceeds(a, b) ? a : b; });
  const Real found = across_row<1>(beats(highest, best) ? columns : place, [](Real a, Real b) { return min(a, b); });
  if (own_row >= rows || threadIdx.x % ROW_THREADS) return;
  const int outer = u32(row) / result.columns, inner = u32(row) % result.columns;
  const Real values[] = {Epilogue::apply(epilogue.load<1, false>(outer, inner, result.columns), 0, found)};
  result.store(outer, inner, narrow_run<Output>(values));
}
