// The first launch of a group norm: each channel's mean over a part of THREADS pixels, and its sum of squares about that.
//
// A block takes LANES runs of channels of one part, so each thread holds LANES pixels of one run. They are read once,
// and the squares are taken in a second pass over registers, so a large mean costs no accuracy.
#pragma once
#include "common/math.cuh"
#include "common/overlap.cuh"
#include "common/result.cuh"

// Gives every thread the sums over all that have its lane, in a fixed order. Each PASS has its own cells.
template <int PASS> DEVICE void add_across_pixels(Real (&sums)[RUN]) {
  __shared__ Real cells[THREADS / 32][RUN][LANES];
#pragma unroll
  for (int i = 0; i < RUN; i++) {
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    if (threadIdx.x % 32 < LANES) cells[threadIdx.x / 32][i][threadIdx.x % LANES] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    sums[i] = 0;
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; warp++) sums[i] += cells[warp][i][threadIdx.x % LANES];
  }
}

// The result has two rows for each part of each image.
DEVICE void group_parts(const Element* x, const Result& result) {
  constexpr u32 PARTS = ceil_div(PIXELS, THREADS), TILES = ceil_div(CHANNELS, LANES * RUN), DEPTH = THREADS / LANES;
  allow_next_kernel();
  const u32 part = blockIdx.x / TILES, start = part % PARTS * THREADS, count = min(PIXELS - start, u32(THREADS));
  const u32 column = (blockIdx.x % TILES * LANES + threadIdx.x % LANES) * RUN, first = threadIdx.x / LANES;
  const Element* const pixels = x + (i64(part / PARTS) * PIXELS + start) * CHANNELS;
  await_previous_kernel();
  if (2 * part >= u32(result.rows)) return;

  Vector<Element, RUN> held[LANES];
#pragma unroll
  for (int each = 0; each < LANES; each++)
    held[each] = load_run<RUN, ALIGNMENT, true>(pixels + i64(min(first + each * DEPTH, count - 1)) * CHANNELS, column, CHANNELS);
  const auto each_held = [&](auto visit) {
#pragma unroll
    for (int each = 0; each < LANES; each++)
      if (first + each * DEPTH < count)
#pragma unroll
        for (int i = 0; i < RUN; i++) visit(i, Real(widen(held[each][i])));
  };

  Real means[RUN] = {}, squares[RUN] = {};
  each_held([&](int i, Real value) { means[i] += value; });
  add_across_pixels<0>(means);
#pragma unroll
  for (Real& mean : means) mean = op::exact_div(mean, Real(count));
  each_held([&](int i, Real value) { squares[i] = fma(value - means[i], value - means[i], squares[i]); });
  add_across_pixels<1>(squares);
  if (first) return;
  result.store(2 * part, column, narrow_run<Output>(means));
  result.store(2 * part + 1, column, narrow_run<Output>(squares));
}
