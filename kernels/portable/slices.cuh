// A line whose every element is made of a sum of COUNT terms: a mean, or a weight gradient from its parts.
//
// A block computes PLACES * RUN neighbouring elements. Each thread adds one of SLICES interleaved slices of the
// terms of RUN elements, whose terms lie side by side in memory while they themselves lie Terms::STEP apart.
// Shared memory puts them in order, and the slices are then added in a fixed order.
#pragma once
#include "common/math.cuh"
#include "common/overlap.cuh"
#include "common/result.cuh"

// Over the middle axis of x seen as [outer][COUNT][inner].
struct Mean {
  static constexpr u32 STEP = 1;
  const Element* x;
  i64 pitch;  // inner

  DEVICE const Element* first(u64 index) const { return x + index / pitch * COUNT * pitch + index % pitch; }
  DEVICE static Sum finish(Sum total) { return op::div(total, Sum(COUNT)); }
};

// Of [COUNT][filters][columns], into PyTorch's order. A run is of channels.
template <class Columns> struct Parts {
  static constexpr u32 STEP = RUN > 1 ? Columns::TAPS : 1;
  const Element* parts;
  i64 pitch;

  DEVICE const Element* first(u64 index) const {
    const u64 channel = index / Columns::TAPS;
    return parts + channel / Columns::CHANNELS * Columns::COLUMNS +
           Columns::column(channel % Columns::CHANNELS, index % Columns::TAPS);
  }
  DEVICE static Sum finish(Sum total) { return total; }
};

DEVICE void add_slice(const Element* first, i64 pitch, u32 slice, Sum (&sums)[RUN]) {
  constexpr i64 ROUNDS = (COUNT + SLICES - 1) / SLICES;
  constexpr int IN_FLIGHT = ROUNDS < 8 ? ROUNDS : 8;
  const Element* term = first + slice * pitch;
  for (i64 round = 0; round < ROUNDS; round += IN_FLIGHT) {
    Vector<Element, RUN> runs[IN_FLIGHT] = {};
#pragma unroll
    for (int load = 0; load < IN_FLIGHT; load++, term += SLICES * pitch)
      if (COUNT % (SLICES * IN_FLIGHT) == 0 || slice < COUNT - (round + load) * SLICES) runs[load].read(term);
#pragma unroll
    for (int load = 0; load < IN_FLIGHT; load++)
#pragma unroll
      for (int i = 0; i < RUN; i++) sums[i] += widen(runs[load][i]);
  }
}

template <class Terms> DEVICE void sum_slices(const Terms& terms, const Result& result, const Epilogue& epilogue) {
  allow_next_kernel();
  constexpr u32 SPAN = PLACES * RUN, STEP = Terms::STEP;
  __shared__ __align__(16) Sum partial[SLICES][SPAN];
  const u64 start = u64(blockIdx.x) * SPAN, end = u64(result.rows) * result.columns;

  // Neighbouring threads read neighbouring memory.
  const u32 slice = TERMS_ADJOIN ? threadIdx.x % SLICES : threadIdx.x / PLACES;
  const u32 place = TERMS_ADJOIN ? threadIdx.x / SLICES : threadIdx.x % PLACES;
  const u32 local = place % (PLACES / STEP) * RUN * STEP + place / (PLACES / STEP);
  const Element* const first = terms.first(start + local);
  const u64 index = start + threadIdx.x * RUN;
  int row = index / result.columns, column = index % result.columns;
  await_previous_kernel();
  if (threadIdx.x < SLICES * PLACES && start + local < end) {
    Sum sums[RUN] = {};
    add_slice(first, terms.pitch, slice, sums);
#pragma unroll
    for (int i = 0; i < RUN; i++) partial[slice][local + i * STEP] = sums[i];
  }
  __syncthreads();
  // Many slices are first added in groups, which takes more threads and less time.
  constexpr int LEFT = SLICES > 64 ? 16 : SLICES;
  if constexpr (LEFT < SLICES) {
    for (u32 cell = threadIdx.x; cell < LEFT * SPAN; cell += THREADS) {
      Sum total = 0;
#pragma unroll 8
      for (u32 each = cell / SPAN; each < SLICES; each += LEFT) total += partial[each][cell % SPAN];
      partial[cell / SPAN][cell % SPAN] = total;
    }
    __syncthreads();
  }
  if (threadIdx.x >= PLACES || index >= end) return;

  Sum totals[RUN] = {};
#pragma unroll 8
  for (int each = 0; each < LEFT; each++)
#pragma unroll
    for (int i = 0; i < RUN; i++) totals[i] += partial[each][threadIdx.x * RUN + i];
  // A run may cross the end of a row.
  Real values[RUN];
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    values[i] = Epilogue::apply(epilogue.load<1, false>(row, column, result.columns), 0, Terms::finish(totals[i]));
    if (!DENSE) result.data[i64(row) * result.pitch + column] = narrow<Output>(values[i]);
    if (++column == result.columns) column = 0, row++;
  }
  if (DENSE) narrow_run<Output>(values).write(result.data + index);
}
