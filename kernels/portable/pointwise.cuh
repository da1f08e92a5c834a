// A line with no product and no norm. Each thread computes RUN neighbouring elements of one row.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

DEVICE void pointwise(const Result& result, const Epilogue& epilogue) {
  allow_next_kernel();
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 runs = ceil_div(result.columns, RUN);
  const u64 row = index / runs;
  const int column = (index - row * runs) * RUN;
  await_previous_kernel();
  if (row >= result.rows) return;

  const auto operands = epilogue.load<RUN, true>(row, column, result.columns);
  Real values[RUN];
#pragma unroll
  for (int i = 0; i < RUN; i++) values[i] = Epilogue::apply(operands, i);
  result.store(row, column, narrow_run<Output>(values));
}
