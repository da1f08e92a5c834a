// RMS norm and, with CENTRED, layer norm, between a fused prologue and epilogue.
//
// ROW_THREADS threads share a row, each taking RUNS runs of RUN elements. With HELD the row stays in
// registers; a longer row is computed again for each pass. The variance is taken about the mean in a
// pass of its own, so a large mean costs no accuracy.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"
#include "portable/across_row.cuh"

constexpr int RUNS = ceil_div(COLUMNS, RUN * ROW_THREADS);
constexpr bool RAGGED = COLUMNS % (RUN * ROW_THREADS) != 0;
constexpr int UNROLLED = HELD ? RUNS : 1;

// A second output, which takes the prologue's values.
template <class T, int ALIGNMENT> struct Saved {
  T* data;

  DEVICE void store(int row, int column, const Real (&values)[RUN]) const {
    store_run<ALIGNMENT>(data + i64(row) * COLUMNS, column, COLUMNS, narrow_run<T>(values));
  }
};

// With EARLY, the epilogue reads only weights, and those are on their way while the previous kernel runs.
template <bool EARLY = false, class... Saves>
DEVICE void norm(const Result& result, const Prologue& prologue, const Epilogue& epilogue, const Saves&... saved) {
  allow_next_kernel();
  const int row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  const int source_row = min(row, result.rows - 1);  // spare threads still take part in the barriers
  const auto column = [](int run) { return (run * ROW_THREADS + int(threadIdx.x % ROW_THREADS)) * RUN; };
  Real held[UNROLLED][RUN];
  Epilogue::Operands<RUN> operands[UNROLLED];
  if constexpr (EARLY)
#pragma unroll
    for (int run = 0; run < UNROLLED; run++) operands[run] = epilogue.load<RUN, RAGGED>(source_row, column(run), COLUMNS);
  await_previous_kernel();

  const auto read = [&](int run, int slot) {
    const auto inputs = prologue.load<RUN, RAGGED>(source_row, column(run), COLUMNS);
    if constexpr (!EARLY) operands[slot] = epilogue.load<RUN, RAGGED>(source_row, column(run), COLUMNS);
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
    if (row < result.rows) (saved.store(row, column(run), held[slot]), ...);
  });
}
