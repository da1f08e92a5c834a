// Softmax, and the sum, mean, product or maximum of a row, between a fused prologue and epilogue.
//
// ROW_THREADS threads share a row, and take it in chunks of ELEMENTS each, as interleaved runs. With HELD
// one chunk covers the row, which is then read once. With EACH the result has a value for each element,
// and otherwise one for the row. A thread keeps its own maximum and sum to the end, so a row of any
// length costs at most two barriers.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"
#include "portable/across_row.cuh"

DEVICE Real lowest() { return __uint_as_float(0xFF800000); }

// NaN wins.
DEVICE f64 larger(f64 a, f64 b) { return exceeds(a, b) ? a : b; }
DEVICE f32 larger(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// For exponents up to 0, where a result too small for a normal f32 does not matter.
DEVICE f32 decay(f32 exponent) { return op::power_of_two(exponent * op::LOG2_E); }
DEVICE f64 decay(f64 exponent) { return op::exp(exponent); }

// A product is a variant of the sum, and the two logarithms are variants of SOFTMAX.
enum class Variant { PLAIN, PROD, LOG_SOFTMAX, LOGSUMEXP };

// RUN divides `columns`.
template <int RUN, Variant VARIANT = Variant::PLAIN, class Before, class After>
DEVICE void along_row(const Result& result, int rows, int columns, const Before& prologue, const After& epilogue) {
  constexpr int RUNS = ELEMENTS / RUN;
  constexpr u32 CHUNK = ELEMENTS * ROW_THREADS;
  constexpr bool PEAKED = SOFTMAX || MAXIMUM, PRODUCT = VARIANT == Variant::PROD, LOGGED = SOFTMAX && VARIANT != Variant::PLAIN;
  static_assert(ELEMENTS % RUN == 0);

  allow_next_kernel();
  const int own_row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  const int row = min(own_row, rows - 1);  // spare threads still take part in the barriers
  const u32 first = threadIdx.x % ROW_THREADS * RUN;
  const auto each_chunk = [&](auto visit) {
    if constexpr (HELD) {
      if (columns) visit(first);
    } else {
#pragma unroll 1
      for (u32 start = 0; start < u32(columns); start += CHUNK) visit(start + first);
    }
  };
  Real held[RUNS][RUN];
  const auto each_held = [&](auto visit) {
#pragma unroll
    for (int index = 0; index < ELEMENTS; index++) visit(held[index / RUN][index % RUN]);
  };
  // Places past the row's end get a value that changes nothing.
  const auto read = [&](u32 start) {
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const u32 column = start + run * RUN * ROW_THREADS;
      const auto inputs = prologue.template load<RUN, RAGGED>(row, column, columns);
      const bool inside = !RAGGED || column < u32(columns);
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const Real value = Before::apply(inputs, i);
        held[run][i] = inside ? value : PEAKED ? lowest() : PRODUCT;
      }
    }
  };
  await_previous_kernel();

  Real peak = lowest(), total = PRODUCT;
  each_chunk([&](u32 start) {
    read(start);
    const Real earlier = peak;
    if constexpr (PEAKED) each_held([&](Real x) { peak = larger(peak, x); });
    Real part = 0;
    if constexpr (SOFTMAX) {
      const Real shift = peak == lowest() ? 0 : peak;  // all that this thread has seen may be masked
      if constexpr (LOGGED) each_held([&](Real x) { part += decay(x - shift); });
      else each_held([&](Real& x) { x = decay(x - shift); });
      if constexpr (!HELD) total *= decay(earlier - shift);
    }
    if constexpr (PRODUCT) {
      each_held([&](Real x) { total *= x; });
    } else {
      if constexpr (!LOGGED) each_held([&](Real x) { part += x; });
      total += part;
    }
  });

  Real highest = 0, whole;
  if constexpr (PEAKED) highest = across_row<0>(peak, [](Real a, Real b) { return larger(a, b); });
  const Real share = SOFTMAX ? decay(peak - highest) : 1;
  if constexpr (MAXIMUM) whole = highest;
  else if constexpr (PRODUCT) whole = across_row<1>(total, [](Real a, Real b) { return a * b; });
  else whole = row_sum<1>(total * share);
  if constexpr (LOGGED) whole = op::log(whole);
  if constexpr (VARIANT == Variant::LOGSUMEXP) whole = op::isinf(highest) ? highest : highest + whole;
  if constexpr (MEAN) whole = op::div(whole, Real(columns));
  if (own_row >= rows) return;

  if constexpr (EACH) {
    constexpr bool OWN = SOFTMAX && VARIANT != Variant::LOGSUMEXP;  // each element has a value of its own
    const Real scale = LOGGED ? 1 : op::div(HELD ? share : 1, whole);
    each_chunk([&](u32 start) {
      if constexpr (VARIANT == Variant::LOG_SOFTMAX) {
        if constexpr (!HELD) read(start);
        each_held([&](Real& x) { x = x - highest - whole; });
      } else if constexpr (SOFTMAX && !LOGGED && !HELD) {
        read(start);
        each_held([&](Real& x) { x = decay(x - highest); });
      }
      // No load may pass a store, so all are issued first.
      typename After::template Operands<RUN> operands[RUNS];
#pragma unroll
      for (int run = 0; run < RUNS; run++)
        operands[run] = epilogue.template load<RUN, RAGGED>(row, start + run * RUN * ROW_THREADS, columns);
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        Real values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++) values[i] = After::apply(operands[run], i, OWN ? held[run][i] * scale : whole);
        Output* const output = result.data + i64(row) * result.pitch;
        store_run<RUN>(output, start + run * RUN * ROW_THREADS, columns, narrow_run<Output>(values));
      }
    });
  } else if (first == 0) {
    const int outer = u32(row) / result.columns, inner = u32(row) % result.columns;
    const Real values[] = {After::apply(epilogue.template load<1, false>(outer, inner, result.columns), 0, whole)};
    result.store(outer, inner, narrow_run<Output>(values));
  }
}
