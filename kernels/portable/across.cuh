// A reduction, a softmax or a running sum along a middle axis, between a fused prologue and epilogue.
//
// x is [outer][count][between][columns]. A thread takes RUN columns of one of SLICES slices of the terms, and its
// neighbours take the next columns. The slices are interleaved, so that a warp reads neighbouring memory, unless the
// kind needs its terms IN_ORDER. A scan over the slices then gives each the total before it and the whole, in a
// fixed order. With ALONG_ROWS the terms are the columns of a row, and RUN is 1.
#pragma once
#include "common/math.cuh"
#include "common/overlap.cuh"
#include "common/result.cuh"

// Each kind has a Total, of some terms. With EACH it gives a value for each term, from that term, the
// total up to it and the whole. Otherwise it gives one, from the whole and the count.
struct Sum {
  using Total = Real;
  static constexpr bool EACH = false, IN_ORDER = false;
  DEVICE static Total nothing() { return 0; }
  DEVICE static Total of(Real x, u32) { return x; }
  DEVICE static Total join(Total earlier, Total later) { return earlier + later; }
  DEVICE static Real value(Total whole, u32) { return whole; }
};
struct Mean : Sum {
  DEVICE static Real value(Total whole, u32 count) { return op::div(whole, Real(count)); }
};
struct Cumsum : Sum {
  static constexpr bool EACH = true, IN_ORDER = true;
  DEVICE static Real value(Real, Total so_far, Total) { return so_far; }
};
struct Prod : Sum {
  DEVICE static Total nothing() { return 1; }
  DEVICE static Total join(Total earlier, Total later) { return earlier * later; }
};
struct Amax : Sum {
  DEVICE static Total nothing() { return __uint_as_float(0xFF800000); }
  DEVICE static Total join(Total earlier, Total later) { return op::maximum(earlier, later); }
};

// The first of equals, and the first NaN before any number.
struct Argmax {
  struct Total { Real best; u32 place; };
  static constexpr bool EACH = false, IN_ORDER = true;
  DEVICE static Total nothing() { return {Amax::nothing(), 0}; }
  DEVICE static Total of(Real x, u32 term) { return {x, term}; }
  DEVICE static Total join(Total earlier, Total later) {
    return exceeds(later.best, earlier.best) && earlier.best == earlier.best ? later : earlier;
  }
  DEVICE static Real value(Total whole, u32) { return whole.place; }
};

struct Logsumexp {
  struct Total { Real peak, powers; };  // the sum of exp(x - peak)
  static constexpr bool EACH = false, IN_ORDER = false;
  DEVICE static Total nothing() { return {Amax::nothing(), 0}; }
  DEVICE static Total of(Real x, u32) { return {x, 1}; }
  DEVICE static Total join(Total earlier, Total later) {
    const Real peak = op::maximum(earlier.peak, later.peak), shift = peak == Amax::nothing() ? 0 : peak;
    return {peak, earlier.powers * op::exp(earlier.peak - shift) + later.powers * op::exp(later.peak - shift)};
  }
  DEVICE static Real value(Total whole, u32) { return op::isinf(whole.peak) ? whole.peak : whole.peak + op::log(whole.powers); }
};
struct Softmax : Logsumexp {
  static constexpr bool EACH = true;
  DEVICE static Real value(Real x, Total, Total whole) { return op::div(op::exp(x - whole.peak), whole.powers); }
};
struct LogSoftmax : Softmax {
  DEVICE static Real value(Real x, Total, Total whole) { return x - whole.peak - op::log(whole.powers); }
};

// `lines` is outer * between: the rows of one term.
template <class Kind>
DEVICE void across(const Result& result, u32 lines, u32 count, u32 between, u32 columns, const Prologue& prologue, const Epilogue& epilogue) {
  using Total = typename Kind::Total;
  constexpr u32 LANES = THREADS / SLICES, STEP = Kind::IN_ORDER ? 1 : SLICES;
  allow_next_kernel();
  const u32 runs = ceil_div(columns, RUN), slice = threadIdx.x / LANES;
  const u64 first_run = u64(blockIdx.x) * LANES, own_run = first_run + threadIdx.x % LANES, all_runs = u64(lines) * runs;
  const u32 line = own_run / runs, column = own_run % runs * RUN;
  // Spare threads have no terms, but take part in the barriers.
  const u32 stretch = ceil_div(count, SLICES), start = Kind::IN_ORDER ? slice * stretch : slice;
  const u32 stop = own_run >= all_runs ? 0 : Kind::IN_ORDER ? min(start + stretch, count) : count;
  const u32 first_row = line / between * count * between + line % between;
  const auto row_of = [&](u32 term) { return int(ALONG_ROWS ? line : first_row + term * between); };
  const auto column_of = [&](u32 term) { return int(ALONG_ROWS ? term : column); };
  const int width = ALONG_ROWS ? count : columns;
  const auto each_term = [&](auto visit) {
#pragma unroll 1
    for (u32 first = start; first < stop; first += AT_ONCE * STEP) {
      Prologue::Operands<RUN> loaded[AT_ONCE];
#pragma unroll
      for (u32 each = 0; each < AT_ONCE; each++) {
        const u32 term = min(first + each * STEP, stop - 1);
        loaded[each] = prologue.load<RUN, true>(row_of(term), column_of(term), width);
      }
#pragma unroll
      for (u32 each = 0; each < AT_ONCE; each++)
        if (first + each * STEP < stop) visit(first + each * STEP, loaded[each]);
    }
  };
  await_previous_kernel();
  if (first_run >= all_runs) return;

  Total whole[RUN], so_far[RUN];
#pragma unroll
  for (int i = 0; i < RUN; i++) whole[i] = so_far[i] = Kind::nothing();
  each_term([&](u32 term, const auto& inputs) {
#pragma unroll
    for (int i = 0; i < RUN; i++) whole[i] = Kind::join(whole[i], Kind::of(Prologue::apply(inputs, i), term));
  });
  if constexpr (SLICES > 1) {
    __shared__ Total cells[RUN][THREADS];
    const auto publish = [&] {
#pragma unroll
      for (int i = 0; i < RUN; i++) cells[i][threadIdx.x] = whole[i];
      __syncthreads();
    };
#pragma unroll 1
    for (u32 distance = LANES; distance < THREADS; distance *= 2) {
      publish();
      if (threadIdx.x >= distance)
#pragma unroll
        for (int i = 0; i < RUN; i++) whole[i] = Kind::join(cells[i][threadIdx.x - distance], whole[i]);
      __syncthreads();
    }
    if constexpr (Kind::EACH) {
      publish();
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        if (slice) so_far[i] = cells[i][threadIdx.x - LANES];
        whole[i] = cells[i][THREADS - LANES + threadIdx.x % LANES];
      }
    }
  }

  Real values[RUN];
  if constexpr (Kind::EACH) {
    each_term([&](u32 term, const auto& inputs) {
      const auto operands = epilogue.load<RUN, true>(row_of(term), column_of(term), width);
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const Real x = Prologue::apply(inputs, i);
        so_far[i] = Kind::join(so_far[i], Kind::of(x, term));
        values[i] = Epilogue::apply(operands, i, Kind::value(x, so_far[i], whole[i]));
      }
      result.store(row_of(term), column_of(term), narrow_run<Output>(values));
    });
  } else if (slice == SLICES - 1 && own_run < all_runs) {
    const auto operands = epilogue.load<RUN, true>(line, column, columns);
#pragma unroll
    for (int i = 0; i < RUN; i++) values[i] = Epilogue::apply(operands, i, Kind::value(whole[i], count));
    result.store(line, column, narrow_run<Output>(values));
  }
}
