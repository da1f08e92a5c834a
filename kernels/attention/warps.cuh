// Attention's two products for the 16 rows of one warp, with the instructions that every GPU has.
#pragma once
#include "attention/fragments.cuh"

// The swizzle spreads eight rows' chunks of 16 bytes over all banks.
template <int ROWS> struct SharedTile {
  u32 base;

  DEVICE u32 address(u32 row, u32 column) const {
    const u32 byte = row * ROW_BYTES + column % PANEL * sizeof(Element);
    return base + column / PANEL * ROWS * ROW_BYTES + (byte ^ byte / 128 % (ROW_BYTES / 16) * 16);
  }

  // By a TEAM of threads, for the rows that are `wanted`. Those outside [from, to) become zeros, and are not read.
  template <int TEAM, class Wanted> DEVICE void copy(const Element* first, i64 stride, int from, int to, Wanted wanted) const {
    constexpr int ROW_CHUNKS = PANEL / 8;
    static_assert(ROWS * ROW_CHUNKS % TEAM == 0);
#pragma unroll
    for (int start = 0; start < ROWS; start += TEAM / ROW_CHUNKS) {
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++) {
        const int row = start + threadIdx.x % TEAM / ROW_CHUNKS, column = panel * PANEL + threadIdx.x % ROW_CHUNKS * 8;
        if (wanted(row))
          asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                       ::"r"(address(row, column)), "l"(first + row * stride + column),
                       "r"(row >= from && row < to && column < SIZE ? 16 : 0) : "memory");
      }
    }
  }
  DEVICE void copy(const Element* first, i64 stride, int from, int to) const {
    copy<THREADS>(first, stride, from, to, [](int) { return true; });
  }

  DEVICE void put(int row, int column, const Vector<Element, 8>& run) const {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"r"(address(row, column)), "r"(run.words[0]), "r"(run.words[1]), "r"(run.words[2]), "r"(run.words[3]) : "memory");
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

// For 16 columns of the queries and of a block of keys.
DEVICE void add_scores(Scores& scores, const u32 (&queries)[4], const SharedTile<TILE_KEYS>& keys, int column) {
#pragma unroll
  for (int key = 0; key < TILE_KEYS; key += 16) {
    u32 right[4];
    keys.load<true, false>(right, key, column);
    multiply(scores + key / 2, queries, right);
  }
}

DEVICE void add_values(Sums& sums, Softmax& softmax, Scores& scores, const SharedTile<TILE_KEYS>& values) {
  softmax.raise_maxima(scores);
  softmax.exponentiate(scores);
  softmax.rescale(sums);
  Weights weights;
  round_weights(weights, scores);
#pragma unroll
  for (int key = 0; key < TILE_KEYS; key += 16) {
#pragma unroll
    for (int column = 0; column < 16 * SIZE_STEPS; column += 16) {
      u32 right[4];
      values.load<false, true>(right, key, column);
      multiply(sums + column / 2, weights[key / 16], right);
    }
  }
}
