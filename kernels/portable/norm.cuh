// RMS norm and, with CENTRED, layer norm, between a fused prologue and epilogue.
//
// ROW_THREADS threads share a row, each taking RUNS runs of RUN elements. With HELD the row stays in
// registers; a longer row is computed again for each pass. The variance is taken about the mean in a
// pass of its own, so a large mean costs no accuracy.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

constexpr int ROW_WARPS = ROW_THREADS / 32, RUNS = ceil_div(COLUMNS, RUN * ROW_THREADS);
constexpr bool RAGGED = COLUMNS % (RUN * ROW_THREADS) != 0;
constexpr int UNROLLED = HELD ? RUNS : 1;

// The sum over a row's threads, in a fixed order. Each pass has its own cells, so one barrier is enough.
template <int PASS> DEVICE Real row_sum(Real value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if constexpr (ROW_WARPS > 1) {
    __shared__ Real cells[THREADS / 32];
    if (threadIdx.x % 32 == 0) cells[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0;
#pragma unroll
    for (int warp = 0; warp < ROW_WARPS; warp++) value += cells[threadIdx.x / ROW_THREADS * ROW_WARPS + warp];
  }
  return value;
}

DEVICE void norm(const Result& result, const Prologue& prologue, const Epilogue& epilogue) {
  allow_next_kernel();
  const int row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  const int source_row = min(row, result.rows - 1);  // spare threads still take part in the barriers
  const auto column = [](int run) { return (run * ROW_THREADS + int(threadIdx.x % ROW_THREADS)) * RUN; };
  await_previous_kernel();

  Real held[UNROLLED][RUN];
  Epilogue::Operands<RUN> operands[UNROLLED];
  const auto read = [&](int run, int slot) {
    const auto inputs = prologue.load<RUN, RAGGED>(source_row, column(run), COLUMNS);
    operands[slot] = epilogue.load<RUN, RAGGED>(source_row, column(run), COLUMNS);
#pragma unroll
    for (int i = 0; i < RUN; i++) held[slot][i] = Prologue::apply(inputs, i);
  };
  const auto each_run = [&](auto visit) {
#pragma unroll UNROLLED
    for (int run = 0; run < RUNS; run++) {
      if constexpr (!HELD) read(run, 0);
      visit(run, HELD ? run : 0);
    }
  };
  const auto total = [&](auto term) {
    Real sum = 0;
    each_run([&](int run, int slot) {
#pragma unroll
      for (int i = 0; i < RUN; i++)
        if (!RAGGED || u32(column(run)) + i < COLUMNS) sum += term(held[slot][i]);
    });
    return sum;
  };
  if constexpr (HELD) each_run(read);

  Real mean = 0;
  if constexpr (CENTRED) mean = op::div(row_sum<0>(total([](Real x) { return x; })), Real(COLUMNS));
  const Real squares = row_sum<1>(total([&](Real x) { return (x - mean) * (x - mean); }));
  const Real scale = rsqrt(squares * Real(1.0 / COLUMNS) + Real(EPSILON));
  each_run([&](int run, int slot) {
    Real values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) values[i] = Epilogue::apply(operands[slot], i, (held[slot][i] - mean) * scale);
    result.store(row, column(run), narrow_run<Output>(values));
  });
}
