// The parts of the weight gradient of a convolution with small groups, as [parts][filters][taps][READ].
//
// A block takes one part, slice and chunk, and TAP_RUN taps: all of them, or some of one line. Its teams share
// the part's pixels, and their sums are then added in a fixed order through shared memory.
#pragma once
#include "portable/depthwise_groups.cuh"

DEVICE void depthwise_parts(const Element* x, const Element* dy, i64 pixels, i64 part_pixels, f32* parts) {
  allow_next_kernel();
  constexpr u32 LINE = TAP_RUN == Image::TAPS ? TAP_RUN : Image::W::TAPS, LINE_RUNS = ceil_div(LINE, TAP_RUN);
  constexpr u32 TAP_RUNS = Image::TAPS / LINE * LINE_RUNS;
  const u32 along = blockIdx.x % LINE_RUNS * TAP_RUN, first_tap = blockIdx.x % TAP_RUNS / LINE_RUNS * LINE + along;
  const u32 chunk = blockIdx.x / TAP_RUNS % CHUNKS;
  const u32 slice = blockIdx.x / (TAP_RUNS * CHUNKS) % SLICES * SLICE, part = blockIdx.x / (TAP_RUNS * CHUNKS * SLICES);
  const u32 lane = threadIdx.x % LANES, team = threadIdx.x / LANES, filter = slice + lane * RUN;
  const u32 begin = min(part * part_pixels, pixels);
  const u32 end = filter < WRITTEN_CHANNELS && team < TEAMS ? min(begin + part_pixels, pixels) : 0;
  await_previous_kernel();

  f32 sums[TAP_RUN][STEP][RUN] = {};
#pragma unroll 1
  for (u32 pixel = begin + team; pixel < end; pixel += TEAMS) {
    Vector<Element, RUN> gradients;
    gradients.read(dy + i64(pixel) * WRITTEN_CHANNELS + filter);
    Chunk under[TAP_RUN] = {};
#pragma unroll
    for (int tap = 0; tap < TAP_RUN; tap++) {
      Point offset = Image::tap_point(TAP_RUNS == 1 ? tap : first_tap);
      if (TAP_RUNS > 1) offset.width += tap;
      const int source = along + tap < LINE ? Image::input_row(Image::output_point(pixel), offset) : -1;
      if (source >= 0) under[tap].read(x + i64(source) * READ_CHANNELS + first_read(filter, chunk));
    }
#pragma unroll
    for (int tap = 0; tap < TAP_RUN; tap++)
#pragma unroll
      for (int step = 0; step < STEP; step++)
#pragma unroll
        for (int i = 0; i < RUN; i++)
          sums[tap][step][i] = fma(read_for(under[tap], i, step), widen(gradients[i]), sums[tap][step][i]);
  }

  __shared__ __align__(16) f32 shares[THREADS * RUN];  // [team][SLICE]
#pragma unroll
  for (int each = 0; each < TAP_RUN * STEP; each++) {
#pragma unroll
    for (int i = 0; i < RUN; i++) shares[threadIdx.x * RUN + i] = sums[each / STEP][each % STEP][i];
    __syncthreads();
    const u32 tap = first_tap + each / STEP, own = slice + threadIdx.x;
    if (threadIdx.x < SLICE && own < WRITTEN_CHANNELS && along + each / STEP < LINE) {
      f32 total = 0;
#pragma unroll 8
      for (int other = 0; other < TEAMS; other++) total += shares[other * SLICE + threadIdx.x];
      parts[((i64(part) * WRITTEN_CHANNELS + own) * Image::TAPS + tap) * READ + chunk * STEP + each % STEP] = total;
    }
    __syncthreads();
  }
}
