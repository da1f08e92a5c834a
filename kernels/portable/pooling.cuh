// One value for each column of each packed sequence: its rows' sum, mean or maximum, or its first or last row.
//
// A block takes LANES runs of one sequence, and its threads share the rows out by their place in that
// sequence. So the order of a sum depends on neither the other sequences nor the bucket.
#pragma once
#include "common/faults.cuh"
#include "common/overlap.cuh"
#include "common/result.cuh"

enum Pooling { POOL_SUM, POOL_MEAN, POOL_MAX, FIRST, LAST };

DEVICE void pool(const Result& result, const Prologue& x, const Epilogue& epilogue, const i32* ends, int rows, Faults faults) {
  constexpr int DEPTH = THREADS / LANES, AT_ONCE = 4;
  allow_next_kernel();
  const u32 parts = ceil_div(result.columns, LANES * RUN), sequence = blockIdx.x / parts;
  const int column = (blockIdx.x % parts * LANES + threadIdx.x % LANES) * RUN, depth = threadIdx.x / LANES;
  await_previous_kernel();
  if (sequence >= result.rows) return;

  int start = sequence ? ends[sequence - 1] : 0, stop = ends[sequence];
  const bool sound = 0 <= start && start <= stop && stop <= rows;
  if (!sound && threadIdx.x == 0) faults.report(BAD_END, start < 0 ? start : stop, rows);
  const int count = sound ? stop - start : 0;
  if (POOLING == LAST && count) start = stop - 1;
  const int taken = POOLING >= FIRST ? min(count, 1) : count;

  const auto join = [](Real a, Real b) { return POOLING != POOL_MAX ? a + b : exceeds(a, b) ? a : b; };
  const Real nothing = POOLING == POOL_MAX ? __uint_as_float(0xFF800000) : 0;
  Real values[RUN];
#pragma unroll
  for (Real& value : values) value = nothing;
  for (u32 row = depth; row < taken; row += AT_ONCE * DEPTH) {
    Prologue::Operands<RUN> loaded[AT_ONCE];
#pragma unroll
    for (int each = 0; each < AT_ONCE; each++)
      loaded[each] = x.load<RUN, true>(start + min(row + each * DEPTH, u32(taken - 1)), column, result.columns);
#pragma unroll
    for (int each = 0; each < AT_ONCE; each++)
#pragma unroll
      for (int i = 0; i < RUN; i++)
        if (row + each * DEPTH < taken) values[i] = join(values[i], Prologue::apply(loaded[each], i));
  }
  if constexpr (DEPTH > 1) {
    __shared__ Real cells[RUN][THREADS];
#pragma unroll
    for (int i = 0; i < RUN; i++) cells[i][threadIdx.x] = values[i];
    __syncthreads();
    if (depth) return;
    for (int other = 1; other < min(DEPTH, taken); other++)
#pragma unroll
      for (int i = 0; i < RUN; i++) values[i] = join(values[i], cells[i][other * LANES + threadIdx.x]);
  }
  const auto operands = epilogue.load<RUN, true>(sequence, column, result.columns);
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    const Real pooled = !count ? 0 : POOLING == POOL_MEAN ? op::div(values[i], Real(count)) : values[i];
    values[i] = Epilogue::apply(operands, i, sound ? pooled : __uint_as_float(0x7FFFFFFF));
  }
  result.store(sequence, column, narrow_run<Output>(values));
}
