// What the tensor-core kernels share: tiles in shared memory, and the softmax of 16 rows in a warp's
// registers. Needs Element, Output, SIZE and PADDED_SIZE.
//
// Both instructions give a lane two neighbouring columns in each eight, of two rows that lie eight apart.
// They take their left operand in the same layout, so a block's weights never leave the registers.
#pragma once
#include "attention/scores.cuh"

// A tile in shared memory is PANELS panels, one after the other, each with PANEL columns of every row.
constexpr int PANEL = PADDED_SIZE % 64 ? 32 : 64, PANELS = PADDED_SIZE / PANEL, ROW_BYTES = PANEL * sizeof(Element);
constexpr int Q_BYTES = PANELS * TILE_ROWS * ROW_BYTES, BLOCK_BYTES = PANELS * TILE_KEYS * ROW_BYTES;
constexpr int SIZE_STEPS = ceil_div(SIZE, 16), KEY_STEPS = TILE_KEYS / 16;

using Scores = f32[TILE_KEYS / 2];
using Weights = u32[KEY_STEPS][4];
using Sums = f32[PADDED_SIZE / 2];

DEVICE constexpr int half_of(int index) { return index / 2 % 2; }
DEVICE constexpr int column_of(int index) { return index / 4 * 8 + index % 2; }
DEVICE int lane_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
DEVICE int lane_column() { return threadIdx.x % 4 * 2; }

// Plain scores stay unscaled until the multiply-add before their exponential.
constexpr bool PLAIN_SCORES = !BIASED && SOFTCAP == 0 && SCALE > 1e-30;
// Otherwise every block needs `score_block`.
constexpr bool HAS_WHOLE_BLOCKS = PLAIN_SCORES && !MASKED;

// `upper` and `lower` are the tile's queries that a lane's two rows hold.
DEVICE void score_block(Scores& scores, const Scoring& scoring, const Tile& tile, int block, int upper = lane_row(),
                        int lower = lane_row() + 8) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Sight sight = scoring.sight(tile, tile.query + (half ? lower : upper), block + lane_column());
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i++) {
      if (half_of(i) != half) continue;
      if constexpr (PLAIN_SCORES) scores[i] = sight.sees(column_of(i)) ? scores[i] : minus_infinity();
      else scores[i] = sight.score(scores[i], column_of(i));
    }
  }
}

// The running maxima and totals of a lane's two rows. A block of hidden keys changes no bit of them.
struct Softmax {
  // Finite, so that subtracting it from minus infinity gives no NaN.
  static constexpr f32 LOWEST = -3.4028234664e38f;
  // A bias may be near the largest f32, so it is scaled only after the maximum has been taken off.
  static constexpr f32 BEFORE = PLAIN_SCORES ? SCALE * op::LOG2_E : 1, AFTER = PLAIN_SCORES ? 1 : op::LOG2_E;
  f32 top[2] = {LOWEST, LOWEST}, total[2] = {}, shrink[2];

  DEVICE void raise_maxima(const Scores& scores) {
    f32 parts[4];
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i++) parts[i % 4] = i < 4 ? scores[i] : fmaxf(parts[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      f32 most = fmaxf(parts[2 * half], parts[2 * half + 1]);
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(top[half], fmaxf(most, __shfl_xor_sync(~0u, most, 2)) * BEFORE);
      shrink[half] = op::power_of_two((top[half] - most) * AFTER);
      top[half] = most;
    }
  }

  // Turns scores into weights.
  DEVICE void exponentiate(Scores& scores) {
    f32 parts[4];
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i++) {
      scores[i] = op::power_of_two(fmaf(scores[i], BEFORE, -top[half_of(i)]) * AFTER);
      parts[i % 4] = i < 4 ? scores[i] : parts[i % 4] + scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; half++) total[half] = fmaf(total[half], shrink[half], parts[2 * half] + parts[2 * half + 1]);
  }

  DEVICE void rescale(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < PADDED_SIZE / 2; i++) sums[i] *= shrink[half_of(i)];
  }
};

template <class T> DEVICE Vector<T, 2> narrow_pair(f32 first, f32 second) {
  const f32 pair[] = {first, second};
  return narrow_run<T>(pair);
}

DEVICE void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 4; i++) weights[i / 4][i % 4] = narrow_pair<Element>(scores[2 * i], scores[2 * i + 1]).words[0];
}

// Among a row's four lanes, word w of lane l becomes word l of lane w.
DEVICE void transpose_in_row(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (i & distance) continue;
      const u32 received = __shfl_xor_sync(~0u, upper ? words[i] : words[i + distance], distance);
      words[i] = upper ? received : words[i];
      words[i + distance] = upper ? words[i + distance] : received;
    }
  }
}

DEVICE f32 row_total(f32 own) {
  own += __shfl_xor_sync(~0u, own, 1);
  return own + __shfl_xor_sync(~0u, own, 2);
}

DEVICE void store_rows(Output* output, const Tile& tile, const Sums& sums, const f32 (&totals)[2]) {
  const int row = tile.query + lane_row(), rows_left = tile.queries - row;
  Output* const first = output + tile.output_row(row) * SIZE;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const f32 total = row_total(totals[half]), factor = total == 0 ? 0 : op::reciprocal(total);
    const auto pair = [&](int eight) {
      return narrow_pair<Output>(sums[4 * eight + 2 * half] * factor, sums[4 * eight + 2 * half + 1] * factor);
    };
    Output* const to = first + 8 * half * HEADS * SIZE;
    const bool inside = 8 * half < rows_left;
    if constexpr (sizeof(Output) == 2) {
#pragma unroll
      for (int eight = 0; eight < PADDED_SIZE / 8; eight += 4) {
        Vector<u16, 8> run;
#pragma unroll
        for (int i = 0; i < 4; i++) run.words[i] = pair(eight + i).words[0];
        transpose_in_row(run.words);
        if (const int column = 8 * eight + 4 * lane_column(); inside && column < SIZE)
          run.write(reinterpret_cast<u16*>(to + column));
      }
    } else {
#pragma unroll
      for (int eight = 0; eight < SIZE / 8; eight++)
        if (inside) pair(eight).write(to + 8 * eight + lane_column());
    }
  }
}

DEVICE bool is_finite(uint4 chunk) {
  constexpr u32 EXPONENTS = SAME<Element, f16> ? 0x7C007C00 : 0x7F807F80, ONES = 0x80008000 - EXPONENTS;
  const auto carries = [](u32 word) { return (word & EXPONENTS) + ONES; };
  return !((carries(chunk.x) | carries(chunk.y) | carries(chunk.z) | carries(chunk.w)) & 0x80008000);
}

// A weight of 0 times NaN is NaN. So 128 threads clear those rows of a block's values that no query sees.
DEVICE void clear_hidden(uint4* values, const Scoring& scoring, const Tile& tile, int block) {
  constexpr int ROW_CHUNKS = ROW_BYTES / 16, PANEL_CHUNKS = TILE_KEYS * ROW_CHUNKS, UNROLLED = MASKED ? 1 : 16;
  const int lowest = tile.lowest(0), keys = tile.keys;
#pragma unroll UNROLLED
  for (int start = 0; start < PANEL_CHUNKS; start += 128) {
    const u32 chunk = start + threadIdx.x % 128;
    const int key = block + chunk / ROW_CHUNKS;
    if (PANEL_CHUNKS % 128 && chunk >= PANEL_CHUNKS) break;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      uint4& held = values[panel * PANEL_CHUNKS + chunk];
      if (key < lowest || key >= keys || (MASKED && !is_finite(held) && scoring.hides_from_all(tile, key))) held = {};
    }
  }
}
