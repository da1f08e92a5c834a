// Combining a value from each of the ROW_THREADS threads that share a row.
#pragma once
#include "common/types.cuh"

// Every thread of the block must call it, and each gets its row's total, combined in a fixed order.
// Each PASS has its own cells, so one barrier is enough.
template <int PASS, class Combine> DEVICE Real across_row(Real value, Combine combine) {
  constexpr int ROW_WARPS = ROW_THREADS / 32;
#pragma unroll
  for (int distance = (ROW_WARPS ? 32 : ROW_THREADS) / 2; distance; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if constexpr (ROW_WARPS > 1) {
    __shared__ Real cells[THREADS / 32];
    if (threadIdx.x % 32 == 0) cells[threadIdx.x / 32] = value;
    __syncthreads();
    value = cells[threadIdx.x / ROW_THREADS * ROW_WARPS + threadIdx.x % ROW_WARPS];
#pragma unroll
    for (int distance = ROW_WARPS / 2; distance; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

template <int PASS> DEVICE Real row_sum(Real value) {
  return across_row<PASS>(value, [](Real a, Real b) { return a + b; });
}
