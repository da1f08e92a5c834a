// The second launch of a group norm: from the parts, each group's mean and 1 over its deviation, for each of its channels.
//
// ROW_THREADS threads share a group of one image. Its squares are those of its parts, and those of their means about its own.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"
#include "portable/across_row.cuh"

// `parts` is [images][PARTS][2][CHANNELS], and the result has two rows for each image.
DEVICE void group_statistics(const Element* parts, const Result& result) {
  constexpr u32 PARTS = ceil_div(PIXELS, PART_PIXELS), WIDTH = CHANNELS / GROUPS;
  constexpr Real SHARE = 1.0 / PIXELS / WIDTH;
  allow_next_kernel();
  const u64 first = u64(blockIdx.x) * (THREADS / ROW_THREADS), own = first + threadIdx.x / ROW_THREADS;
  const u64 groups = u64(result.rows / 2) * GROUPS, group = min(own, groups - 1);  // spare threads still take part in the barriers
  const u32 image = group / GROUPS, column = group % GROUPS * WIDTH, lane = threadIdx.x % ROW_THREADS;
  await_previous_kernel();
  if (first >= groups) return;

  const Element* const means = parts + i64(image) * PARTS * 2 * CHANNELS + column;
  const auto total = [&](auto term) {
    Real sum = 0;
#pragma unroll 4
    for (u64 index = lane; index < u64(PARTS) * WIDTH; index += ROW_THREADS) {
      const Element* const mean = means + index / WIDTH * 2 * CHANNELS + index % WIDTH;
      sum += term(Real(min(PIXELS - u32(index / WIDTH) * PART_PIXELS, u32(PART_PIXELS))), Real(*mean), Real(mean[CHANNELS]));
    }
    return sum;
  };
  const Real pivot = *means;
  const Real mean = pivot + SHARE * row_sum<0>(total([&](Real count, Real own, Real) { return count * (own - pivot); }));
  const Real squares = row_sum<1>(total([&](Real count, Real own, Real within) { return within + count * (own - mean) * (own - mean); }));
  const Real scale = rsqrt(squares * SHARE + Real(EPSILON));
  if (own >= groups) return;
  Output* const output = result.data + i64(image) * 2 * CHANNELS + column;
  for (u32 channel = lane; channel < WIDTH; channel += ROW_THREADS) output[channel] = mean, output[CHANNELS + channel] = scale;
}
