// x times w transposed on the ordinary cores, in Real, for any element type and any GPU.
//
// A block computes a TILE by TILE square from slices of both operands in shared memory, and each thread
// a SIDE by SIDE part of it. In f64 it is the reference that the tensor-core kernels are checked against.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

constexpr int SIDE = 4, LANES = TILE / SIDE, SLICE = 16;
static_assert(LANES * LANES == THREADS);

// Element (row, k) is at `row * pitch + k / 64 * block + k % 64`, which covers rows and tiled weights.
struct Matrix {
  const Element* data;
  i64 pitch, block;

  DEVICE void copy_slice(Real (&slice)[SLICE][TILE + 1], int first_row, int rows, int first_k, int depth) const {
    const int k = first_k + threadIdx.x % SLICE;
    for (int i = threadIdx.x / SLICE; i < TILE; i += THREADS / SLICE) {
      const bool inside = i < rows - first_row && k < depth;
      slice[k - first_k][i] = inside ? Real(widen(data[(first_row + i) * pitch + k / 64 * block + k % 64])) : 0;
    }
  }
};

DEVICE void plain_gemm(const Matrix& x, const Matrix (&w)[PRODUCTS], int depth, const Result& result,
                       const Epilogue& epilogue) {
  __shared__ Real x_slice[SLICE][TILE + 1], w_slice[PRODUCTS][SLICE][TILE + 1];
  allow_next_kernel();
  const int row_tiles = ceil_div(result.rows, TILE);
  const int first_row = blockIdx.x % row_tiles * TILE, first_column = blockIdx.x / row_tiles * TILE;
  const int down = threadIdx.x / LANES, across = threadIdx.x % LANES;
  await_previous_kernel();

  Real sums[SIDE * SIDE][PRODUCTS] = {};
  for (int slice = 0; slice < ceil_div(depth, SLICE); slice++) {
    x.copy_slice(x_slice, first_row, result.rows, slice * SLICE, depth);
#pragma unroll
    for (int p = 0; p < PRODUCTS; p++) w[p].copy_slice(w_slice[p], first_column, result.columns, slice * SLICE, depth);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < SLICE; k++)
#pragma unroll
      for (int i = 0; i < SIDE * SIDE; i++)
#pragma unroll
        for (int p = 0; p < PRODUCTS; p++)
          sums[i][p] = fma(x_slice[k][down + i / SIDE * LANES], w_slice[p][k][across + i % SIDE * LANES], sums[i][p]);
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < SIDE * SIDE; i++) {
    const int row = first_row + down + i / SIDE * LANES, column = first_column + across + i % SIDE * LANES;
    const auto operands = epilogue.load<1, true>(min(row, result.rows - 1), column, result.columns);
    const Real value[] = {Epilogue::apply(operands, 0, sums[i][0], sums[i][PRODUCTS - 1])};
    result.store(row, column, narrow_run<Output>(value));
  }
}
