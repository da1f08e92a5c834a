// A line in which each thread computes RUN neighbouring elements of one row, on its own.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

// Whether an anchor wants the last rows first.
template <class Anchor> constexpr bool BACKWARDS = false;

// In place of an anchor, for a line that has none. It knows the line's inputs of the output's shape, which
// come from memory rather than from L2.
template <class... Inputs> struct Elementwise {
  DEVICE void operator()(int, int, Real (&)[RUN]) const {}
  DEVICE void prefetch(u64) const {}
};
template <class Input, class... Rest> struct Elementwise<Input, Rest...> : Elementwise<Rest...> {
  const Input* data;

  DEVICE Elementwise(const Input* data, const Rest*... rest) : Elementwise<Rest...>{rest...}, data(data) {}
  DEVICE void prefetch(u64 element) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + element));
    Elementwise<Rest...>::prefetch(element);
  }
};

// What to do while the previous kernel ends.
template <class Anchor> DEVICE void approach(const Anchor&, u64) {}
template <class... Inputs> DEVICE void approach(const Elementwise<Inputs...>& inputs, u64 element) { inputs.prefetch(element); }

// `anchor(row, column, values)` adds to zeros the part of the line that is not elementwise, if it has one.
template <class Anchor> DEVICE void pointwise(const Result& result, const Epilogue& epilogue, Anchor anchor) {
  allow_next_kernel();
  const u64 index = u64(BACKWARDS<Anchor> ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * THREADS + threadIdx.x;
  const u32 runs = ceil_div(result.columns, RUN);
  const u64 row = index / runs;
  const int column = (index - row * runs) * RUN;
  if (row < result.rows) approach(anchor, row * result.columns + column);
  await_previous_kernel();
  if (row >= result.rows) return;

  const auto operands = epilogue.load<RUN, true>(row, column, result.columns);
  Real values[RUN] = {};
  anchor(int(row), column, values);
#pragma unroll
  for (int i = 0; i < RUN; i++) values[i] = Epilogue::apply(operands, i, values[i]);
  result.store(row, column, narrow_run<Output>(values));
}
