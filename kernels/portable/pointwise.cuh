// A line in which each thread computes RUN neighbouring elements of one row, on its own.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

// Whether an anchor wants the last rows first.
template <class Anchor> constexpr bool BACKWARDS = false;

// `anchor(row, column, values)` adds to zeros the part of the line that is not elementwise, if it has one.
template <class Anchor> DEVICE void pointwise(const Result& result, const Epilogue& epilogue, Anchor anchor) {
  allow_next_kernel();
  const u64 index = u64(BACKWARDS<Anchor> ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * THREADS + threadIdx.x;
  const u32 runs = ceil_div(result.columns, RUN);
  const u64 row = index / runs;
  const int column = (index - row * runs) * RUN;
  await_previous_kernel();
  if (row >= result.rows) return;

  const auto operands = epilogue.load<RUN, true>(row, column, result.columns);
  Real values[RUN] = {};
  anchor(int(row), column, values);
#pragma unroll
  for (int i = 0; i < RUN; i++) values[i] = Epilogue::apply(operands, i, values[i]);
  result.store(row, column, narrow_run<Output>(values));
}

struct NoAnchor {
  DEVICE void operator()(int, int, Real (&)[RUN]) const {}
};
