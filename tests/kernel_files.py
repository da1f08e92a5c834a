"""A source with a header, shared memory, a call, a stack and spills, for the tools that read kernels."""

HEADER = """__device__ inline float square(float x) {
  return x * x + 1.0f;
}
"""
SOURCE = """#include "maths.cuh"
__device__ __noinline__ float far(float x, int n) {
  float table[64];
  for (int i = 0; i < 64; i++) table[i] = x * i;
  return table[n & 63];
}
__global__ void __launch_bounds__(128) scale(float* y, const float* x, int n) {
  __shared__ float s[128];
  s[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = square(s[127 - threadIdx.x]);
}
extern "C" __global__ void stacked(float* y, int n) { y[0] = far(y[1], n); }
__global__ void __launch_bounds__(1024, 2) spilling(float* y, int n) {
  float a[48];
#pragma unroll
  for (int i = 0; i < 48; i++) a[i] = y[i * n];
  for (int k = 0; k < n; k++)
#pragma unroll
    for (int i = 0; i < 48; i++) a[i] = a[i] * a[(i + 7) % 48] + k;
#pragma unroll
  for (int i = 0; i < 48; i++) y[i * n] = a[i];
}
"""
# An edit to HEADER that gives `scale` 1 KiB of stack.
WITH_STACK = """__device__ inline float square(float x) {
  volatile float table[256];
  for (int i = 0; i < 256; i++) table[i] = x * i;
  return table[int(x) & 255];
}
"""


def write_kernels(folder, header=HEADER, source=SOURCE):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "maths.cuh").write_text(header)
    (folder / "k.cu").write_text(source)
    return folder / "k.cu"
