// Attention on any GPU's tensor cores. Each of a block's four warps has 16 of a tile's queries.
//
// Shared memory holds the tile's q and one block each of k and v. A block's v is copied while its scores
// are computed, and the next block's k while its values are weighted.
#pragma once
#include "attention/fragments.cuh"

static_assert(THREADS == 128 && TILE_ROWS == 64);

// The swizzle spreads eight rows' chunks of 16 bytes over all banks.
template <int ROWS> struct SharedTile {
  u32 base;

  DEVICE u32 address(u32 row, u32 column) const {
    const u32 byte = row * ROW_BYTES + column % PANEL * sizeof(Element);
    return base + column / PANEL * ROWS * ROW_BYTES + (byte ^ byte / 128 % (ROW_BYTES / 16) * 16);
  }

  // Rows outside [from, to) become zeros, and are not read.
  DEVICE void copy(const Element* first, i64 stride, int from, int to) const {
    constexpr int ROW_CHUNKS = PANEL / 8;
    static_assert(ROWS * ROW_CHUNKS % THREADS == 0);
#pragma unroll
    for (int start = 0; start < ROWS; start += THREADS / ROW_CHUNKS) {
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++) {
        const int row = start + threadIdx.x / ROW_CHUNKS, column = panel * PANEL + threadIdx.x % ROW_CHUNKS * 8;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(address(row, column)), "l"(first + row * stride + column),
                     "r"(row >= from && row < to && column < SIZE ? 16 : 0) : "memory");
      }
    }
  }

  // The 16 by 16 elements at a corner, as four matrices: down and then across, or with ACROSS the other way.
  template <bool ACROSS, bool TRANSPOSED> DEVICE void load(u32 (&words)[4], int row, int column) const {
    const u32 lane = threadIdx.x % 32, first = lane / 8 % 2 * 8, second = lane / 16 * 8;
    const u32 at = address(row + lane % 8 + (ACROSS ? second : first), column + (ACROSS ? first : second));
#define LOAD(qualifiers)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" qualifiers ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at) : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
  }
};

DEVICE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Adds the product of two 16 by 16 matrices to the eight values that start at `sums`.
DEVICE void multiply(f32* sums, const u32 (&left)[4], const u32 (&right)[4]) {
#define MULTIPLY(type)                                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                       \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[2 * half]), "r"(right[2 * half + 1]))
#pragma unroll
  for (int half = 0; half < 2; half++, sums += 4)
    if constexpr (SAME<Element, f16>) MULTIPLY("f16");
    else MULTIPLY("bf16");
#undef MULTIPLY
}

DEVICE void attend(const Strided<Element>& q, const Strided<Element>& k, const Strided<Element>& v, const Sequences& sequences,
                   const Scoring& scoring, Output* output) {
  extern __shared__ __align__(1024) u8 memory[];
  const SharedTile<TILE_ROWS> queries{u32(__cvta_generic_to_shared(memory))};
  const SharedTile<TILE_KEYS> keys{queries.base + Q_BYTES}, values{keys.base + BLOCK_BYTES};
  allow_next_kernel();
  Walker walker{sequences, blockIdx.x, gridDim.x};
  for (Tile tile = walker.first(); tile.exists(); tile = walker.next()) {
    const auto copy_block = [&](const SharedTile<TILE_KEYS>& to, const Strided<Element>& from, int block) {
      to.copy(from.row(tile.batch, tile.kv_head(), tile.key_start + block), from.row_stride, tile.lowest(0) - block, tile.keys - block);
    };
    queries.copy(q.row(tile.batch, tile.head, tile.query_start + tile.query), q.row_stride, 0, tile.queries - tile.query);
    copy_block(keys, k, tile.last_block);
    Softmax softmax;
    Sums sums = {};
#pragma unroll 1
    for (int block = tile.last_block; block >= tile.first_block; block -= TILE_KEYS) {
      await_copies();
      copy_block(values, v, block);
      Scores scores = {};
      u32 left[4], right[4];
#pragma unroll
      for (int column = 0; column < 16 * SIZE_STEPS; column += 16) {
        queries.load<false, false>(left, threadIdx.x / 32 * 16, column);
#pragma unroll
        for (int key = 0; key < TILE_KEYS; key += 16) {
          keys.load<true, false>(right, key, column);
          multiply(scores + key / 2, left, right);
        }
      }
      await_copies();
      if (block > tile.first_block) copy_block(keys, k, block - TILE_KEYS);
      if constexpr (MASKED) {
        clear_hidden(reinterpret_cast<uint4*>(memory + Q_BYTES + BLOCK_BYTES), scoring, tile, block);
        __syncthreads();
      }
      if (!HAS_WHOLE_BLOCKS || block > tile.whole_to || block < tile.whole_from) score_block(scores, scoring, tile, block);
      softmax.raise_maxima(scores);
      softmax.exponentiate(scores);
      softmax.rescale(sums);
      Weights weights;
      round_weights(weights, scores);
#pragma unroll
      for (int key = 0; key < TILE_KEYS; key += 16) {
#pragma unroll
        for (int column = 0; column < 16 * SIZE_STEPS; column += 16) {
          values.load<false, true>(right, key, column);
          multiply(sums + column / 2, weights[key / 16], right);
        }
      }
    }
    store_rows(output, tile, sums, softmax.total);
  }
  if (threadIdx.x < 32) walker.finish();
}
