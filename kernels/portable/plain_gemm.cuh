// Every kind of product on the ordinary cores, for any element types and any GPU.
//
// A block computes HEIGHT rows by WIDTH columns of each product from slices of the operands in shared memory,
// while the next slices are on their way to registers. A thread has pairs of neighbouring rows and columns,
// 64 sums in all. In f64 it is the reference that the tensor-core kernels are checked against.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

constexpr int LANES = 16, SLICE = 16, DOWN = HEIGHT / LANES, ACROSS = WIDTH / LANES;
static_assert(LANES * LANES == THREADS);

// The position in the tile of a thread's `index`th row or column.
DEVICE int spread(int lane, int index) { return index / 2 * 2 * LANES + lane * 2 + index % 2; }

// An operand as `rows` by `depth`, where depth is summed. Element (row, k) is at `k * pitch + row` if TRANSPOSED,
// or else at `row * pitch + k / RUN * block + k % RUN`, which covers rows and tiled weights. Where SCALED_ROWS is
// not 0, so many rows by SCALE_BLOCK columns share a scale.
template <class Element, int SIDE, bool TRANSPOSED, int SCALED_ROWS> struct Matrix {
  static constexpr int RUN = TILE_BYTES / sizeof(Element), SHARE = SIDE * SLICE / THREADS;
  static constexpr int ROW_STEP = TRANSPOSED ? 0 : THREADS / SLICE, K_STEP = TRANSPOSED ? THREADS / SIDE : 0;
  using Slice = Sum[SLICE][SIDE + 16 / sizeof(Sum)];
  struct Share { Element elements[SHARE]; };

  const Element* data;
  i64 pitch, block, next;  // `next` leads to the next matrix of a batch, or to the next group's
  int rows, depth;
  const f32* scales;

  DEVICE static int own_row() { return TRANSPOSED ? threadIdx.x % SIDE : threadIdx.x / SLICE; }
  DEVICE static int own_k() { return TRANSPOSED ? threadIdx.x / SIDE : threadIdx.x % SLICE; }

  DEVICE Share fetch(int first_row, u32 first_k) const {
    const u32 row = first_row + own_row(), k = first_k + own_k();
    const Element* from = data + (TRANSPOSED ? k * pitch + row : row * pitch + k / RUN * block + k % RUN);
    Share share;
#pragma unroll
    for (int i = 0; i < SHARE; i++, from += (ROW_STEP + K_STEP) * pitch)
      share.elements[i] = row + i * ROW_STEP < rows && k + i * K_STEP < depth ? *from : Element{};
    return share;
  }

  DEVICE void deposit(const Share& share, Slice& slice, int first_row, u32 first_k) const {
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
      const int row = own_row() + i * ROW_STEP;
      Sum value = widen(share.elements[i]);
      if constexpr (SCALED_ROWS > 0) {
        const i64 scale_row = min(first_row + row, rows - 1) / SCALED_ROWS;
        value *= scales[scale_row * (depth / SCALE_BLOCK) + first_k / SCALE_BLOCK];
      }
      slice[own_k() + i * K_STEP][row] = value;
    }
  }
};

// The rows of x in a block's tile, and the matrix of the batch, or the group, that they belong to.
struct Rows {
  int matrix, first, end;
};

// Each group starts a new tile. The rows after the last end are a group of their own, numbered `groups`.
DEVICE Rows rows_of_group(const i32* ends, int groups, int rows, int tile) {
  int start = 0;
  for (int group = 0; group <= groups; group++) {
    const int end = group < groups ? max(start, min(ends[group], rows)) : rows;
    const int tiles = ceil_div(end - start, HEIGHT);
    if (tile < tiles) return {group, start + tile * HEIGHT, end};
    tile -= tiles, start = end;
  }
  return {groups, rows, rows};
}

template <class X, class W>
DEVICE void multiply(const X& x, const W (&w)[PRODUCTS], int first_row, int first_column,
                     Sum (&sums)[DOWN][ACROSS][PRODUCTS]) {
  __shared__ alignas(16) typename X::Slice x_slice;
  __shared__ alignas(16) typename W::Slice w_slices[PRODUCTS];
  auto x_share = x.fetch(first_row, 0);
  typename W::Share w_shares[PRODUCTS];
#pragma unroll
  for (int p = 0; p < PRODUCTS; p++) w_shares[p] = w[p].fetch(first_column, 0);

  for (u32 first_k = 0; first_k < x.depth; first_k += SLICE) {
    x.deposit(x_share, x_slice, first_row, first_k);
    x_share = x.fetch(first_row, first_k + SLICE);
#pragma unroll
    for (int p = 0; p < PRODUCTS; p++) {
      w[p].deposit(w_shares[p], w_slices[p], first_column, first_k);
      w_shares[p] = w[p].fetch(first_column, first_k + SLICE);
    }
    __syncthreads();
#pragma unroll 2
    for (int k = 0; k < SLICE; k++)
#pragma unroll
      for (int i = 0; i < DOWN * ACROSS * PRODUCTS; i++) {
        const int row = i / PRODUCTS / ACROSS, column = i / PRODUCTS % ACROSS, p = i % PRODUCTS;
        sums[row][column][p] = fma(x_slice[k][spread(threadIdx.x / LANES, row)],
                                   w_slices[p][k][spread(threadIdx.x % LANES, column)], sums[row][column][p]);
      }
    __syncthreads();
  }
}

// Registers cannot be indexed, so a loop that is not unrolled takes the first item and moves the others up.
template <class Item, int COUNT> DEVICE void drop_first(Item (&items)[COUNT]) {
#pragma unroll
  for (int i = 1; i < COUNT; i++) memcpy(&items[i - 1], &items[i], sizeof(Item));
}

// `all` has each product's w, or in a ragged product each group's. With no groups, `tiles` covers one matrix of x.
template <class X, class W, int COUNT>
DEVICE void plain_gemm(X x, const W (&all)[COUNT], const i32* ends, int groups, u32 tiles, const Result& result,
                       const Epilogue& epilogue) {
  allow_next_kernel();
  const u32 across = ceil_div(result.columns, WIDTH);
  const int tile = blockIdx.x % tiles, first_column = blockIdx.x / tiles % across * WIDTH;
  await_previous_kernel();
  const Rows rows = GROUPED ? rows_of_group(ends, groups, x.rows, tile)
                            : Rows{int(blockIdx.x / tiles / across), tile * HEIGHT, x.rows};
  if (rows.first >= rows.end) return;
  const int rows_before = GROUPED ? 0 : rows.matrix * x.rows;

  W w[PRODUCTS];
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    if (i < PRODUCTS || i == rows.matrix) w[i % PRODUCTS] = all[i];
#pragma unroll
  for (int p = 0; p < PRODUCTS; p++) w[p].data += rows.matrix * w[p].next;
  const bool idle = first_column >= w[0].rows || (GROUPED && rows.matrix == groups);
  x.data += rows.matrix * x.next, x.rows = rows.end, x.depth = w[0].depth;

  Sum sums[DOWN][ACROSS][PRODUCTS] = {};
  if (!idle) multiply(x, w, rows.first, first_column, sums);

#pragma unroll 1
  for (int i = 0; i < DOWN; i++, drop_first(sums)) {
    const int within = spread(threadIdx.x / LANES, i), row = rows_before + rows.first + within;
    if (within >= rows.end - rows.first) return;
#pragma unroll 1
    for (int j = 0; j < ACROSS; j++, drop_first(sums[0])) {
      const int column = first_column + spread(threadIdx.x % LANES, j);
      // Past a narrow group's columns the sum is of x times zeros, which a NaN in x would spoil.
      const Real first = column < w[0].rows ? sums[0][0][0] : 0;
      const auto operands = epilogue.load<1, true>(row, column, result.columns);
      const Real value[] = {Epilogue::apply(operands, 0, first, sums[0][0][PRODUCTS - 1])};
      result.store(row, column, narrow_run<Output>(value));
    }
  }
}
