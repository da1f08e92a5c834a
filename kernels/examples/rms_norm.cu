// RMS norm of bf16 rows: out = x * rsqrt(mean(x^2) + eps) * gamma. Its spec is plans/custom-rms-norm.yaml.
//
// The work is bound by memory, so a row is read once, in 16-byte vectors, and waits in registers while its
// squares are added up. A block is THREADS x ROWS: each of its ROWS rows belongs to THREADS threads.
// Warps add by shuffles, and meet once, in shared memory.
//
// HIDDEN   the length of a row, a multiple of 8
// THREADS  threads a row: more finish one row sooner, fewer keep more loads in flight for each
// ROWS     rows a block
#include <cuda_bf16.h>

constexpr int VECTORS = HIDDEN / 8;
constexpr int HELD = (VECTORS + THREADS - 1) / THREADS;
constexpr int WARPS = THREADS / 32;
static_assert(HIDDEN % 8 == 0 && THREADS % 32 == 0, "rows are whole vectors, and belong to whole warps");

__device__ __forceinline__ float2 pair_of(const uint4& vector, int pair) {
  const unsigned bits = (&vector.x)[pair];
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000u)};
}

__global__ __launch_bounds__(THREADS * ROWS) void rms_norm(uint4* __restrict__ out, const uint4* __restrict__ x,
                                                           const uint4* __restrict__ gamma, int rows, float eps) {
  __shared__ float partial[ROWS][WARPS];
  const long long row = static_cast<long long>(blockIdx.x) * ROWS + threadIdx.y;

  // All loads are issued before the first use. Threads past the last row hold zeros, and still reach the barrier.
  uint4 values[HELD], scales[HELD];
#pragma unroll
  for (int step = 0; step < HELD; step++) {
    const int column = step * THREADS + threadIdx.x;
    const bool inside = row < rows && column < VECTORS;
    values[step] = inside ? x[row * VECTORS + column] : uint4{};
    scales[step] = inside ? gamma[column] : uint4{};
  }

  float squares = 0;
#pragma unroll
  for (int step = 0; step < HELD; step++) {
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
      const float2 value = pair_of(values[step], pair);
      squares += value.x * value.x + value.y * value.y;
    }
  }
#pragma unroll
  for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  if (threadIdx.x % 32 == 0) partial[threadIdx.y][threadIdx.x / 32] = squares;
  __syncthreads();

  // Every thread adds the few partial sums for itself, which saves a second barrier.
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) total += partial[threadIdx.y][warp];
  const float factor = rsqrtf(total / HIDDEN + eps);

#pragma unroll
  for (int step = 0; step < HELD; step++) {
    uint4 result;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
      const float2 value = pair_of(values[step], pair), scale = pair_of(scales[step], pair);
      const __nv_bfloat162_raw rounded = __floats2bfloat162_rn(value.x * factor * scale.x, value.y * factor * scale.y);
      (&result.x)[pair] = rounded.x | unsigned(rounded.y) << 16;
    }
    const int column = step * THREADS + threadIdx.x;
    if (row < rows && column < VECTORS) out[row * VECTORS + column] = result;
  }
}
