// A residual add and an RMS norm, both in place. Its spec is plans/custom-add-rms-norm.yaml.
//
//   residual = x + residual
//   x = residual * rsqrt(mean(residual^2) + eps) * gamma
//
// A block takes one row, in 16-byte vectors. The sum is rounded to T before it is normalised, so the norm is of
// the very values that the next layer reads. It waits in registers while its squares are added up.
//
// T        float, __half or __nv_bfloat16
// HIDDEN   the length of a row, a whole number of vectors
// THREADS  threads a row, a multiple of 32
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T> struct alignas(16) Vector {
  static constexpr int SIZE = 16 / sizeof(T);
  T values[SIZE];
};

// Every thread of the block gets the sum.
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float partial[THREADS / 32];
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; warp++) total += partial[warp];
  return total;
}

template <class T>
__global__ __launch_bounds__(THREADS) void add_rms_norm(T* __restrict__ x, T* __restrict__ residual,
                                                        const T* __restrict__ gamma, float eps) {
  constexpr int SIZE = Vector<T>::SIZE, VECTORS = HIDDEN / SIZE, HELD = (VECTORS + THREADS - 1) / THREADS;
  static_assert(HIDDEN % SIZE == 0 && THREADS % 32 == 0, "rows are whole vectors, and blocks whole warps");
  const long long start = static_cast<long long>(blockIdx.x) * HIDDEN;
  auto* row = reinterpret_cast<Vector<T>*>(x + start);
  auto* stream = reinterpret_cast<Vector<T>*>(residual + start);

  Vector<T> sums[HELD];
  float squares = 0;
#pragma unroll
  for (int step = 0; step < HELD; step++) {
    const int column = step * THREADS + threadIdx.x;
    if (column >= VECTORS) continue;
    const Vector<T> update = row[column], before = stream[column];
#pragma unroll
    for (int i = 0; i < SIZE; i++) {
      sums[step].values[i] = T(float(update.values[i]) + float(before.values[i]));
      squares += float(sums[step].values[i]) * float(sums[step].values[i]);
    }
    stream[column] = sums[step];
  }

  const float factor = rsqrtf(block_sum(squares) / HIDDEN + eps);
#pragma unroll
  for (int step = 0; step < HELD; step++) {
    const int column = step * THREADS + threadIdx.x;
    if (column >= VECTORS) continue;
    Vector<T> result = reinterpret_cast<const Vector<T>*>(gamma)[column];
#pragma unroll
    for (int i = 0; i < SIZE; i++) result.values[i] = T(float(sums[step].values[i]) * factor * float(result.values[i]));
    row[column] = result;
  }
}
