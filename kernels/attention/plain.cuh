// Attention of any types and head size, in Real arithmetic. Each warp has tiles of its own.
// Needs SIZE and RUN, a number of elements that divides the start of every row of q and k, and SIZE.
//
// Each lane scores one key of a block. The lanes then share those weights, and each sums some columns of v.
#pragma once
#include "attention/scores.cuh"

static_assert(TILE_KEYS == 32);
constexpr int LANE_COLUMNS = ceil_div(SIZE, 32);

template <class Join> DEVICE Real across_warp(Real value, Join join) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value = join(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// With this lane's own key.
template <class Q, class K> DEVICE void multiply(Real (&products)[TILE_ROWS], const Strided<Q>& q, const K* own, const Tile& tile) {
#pragma unroll 1
  for (int column = 0; column < SIZE; column += RUN) {
    Vector<K, RUN> right;
    right.read(own + column);
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) {
      Vector<Q, RUN> left;
      left.read(q.row(tile.batch, tile.head, tile.query_start + min(tile.query + row, tile.queries - 1)) + column);
#pragma unroll
      for (int i = 0; i < RUN; i++) products[row] = fma(Real(widen(left[i])), Real(widen(right[i])), products[row]);
    }
  }
}

template <class Q, class K, class V>
DEVICE void attend(const Strided<Q>& q, const Strided<K>& k, const Strided<V>& v, const Sequences& sequences,
                   const Scoring& scoring, Output* output) {
  const int lane = threadIdx.x % 32;
  allow_next_kernel();
  Walker walker{sequences, blockIdx.x * (THREADS / 32) + threadIdx.x / 32, gridDim.x * (THREADS / 32)};
  for (Tile tile = walker.first(); tile.exists(); tile = walker.next()) {
    Real top[TILE_ROWS], total[TILE_ROWS] = {}, sums[TILE_ROWS][LANE_COLUMNS] = {};
#pragma unroll
    for (Real& each : top) each = minus_infinity();
    for (int block = tile.first_block; block <= tile.last_block; block += TILE_KEYS) {
      const int count = min(TILE_KEYS, tile.keys - block);
      Real weights[TILE_ROWS] = {};
      const int page = PAGE ? sequences.page(tile, block + lane) : 0;
      if (lane < count) multiply(weights, q, key_row(k, tile, page, block + lane), tile);
#pragma unroll
      for (int row = 0; row < TILE_ROWS; row++) {
        const Real score = scoring.sight(tile, tile.query + row, block).score(weights[row], lane);
        const Real most = fmax(top[row], across_warp(score, [](Real a, Real b) { return fmax(a, b); }));
        const Real base = most == minus_infinity() ? 0 : most, shrink = op::exp(top[row] - base);
        weights[row] = op::exp(score - base);
        top[row] = most, total[row] = fma(total[row], shrink, weights[row]);
#pragma unroll
        for (Real& sum : sums[row]) sum *= shrink;
        if (score == minus_infinity()) weights[row] = -1;  // its value may be NaN, and is skipped
      }
#pragma unroll 2
      for (int key = 0; key < count; key++) {
        const V* const values = key_row(v, tile, PAGE ? __shfl_sync(~0u, page, key) : 0, block + key);
        Real held[LANE_COLUMNS];
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) held[i] = widen(values[min(32 * i + lane, SIZE - 1)]);
#pragma unroll
        for (int row = 0; row < TILE_ROWS; row++) {
          const Real weight = __shfl_sync(~0u, weights[row], key);
#pragma unroll
          for (int i = 0; i < LANE_COLUMNS; i++)
            if (weight != -1) sums[row][i] = fma(weight, held[i], sums[row][i]);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row++) {
      const Real whole = across_warp(total[row], [](Real a, Real b) { return a + b; });
#pragma unroll
      for (int i = 0; i < LANE_COLUMNS; i++)
        if (tile.query + row < tile.queries && 32 * i + lane < SIZE)
          output[tile.output_row(tile.query + row) * SIZE + 32 * i + lane] =
              narrow<Output>(whole == 0 ? Real(0) : op::div(sums[row][i], whole));
    }
  }
  walker.finish();
}
