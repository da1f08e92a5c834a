// From the product of a query and a key to their score. Needs Real, Bias, SCALE, SOFTCAP (0 for none), BIASED and MASKED.
#pragma once
#include "attention/schedule.cuh"
#include "common/math.cuh"

// With a cache, k and v are its two halves, and their batches are its pages.
template <class T> DEVICE const T* key_row(const Strided<T>& rows, const Tile& tile, int page, int key) {
  if constexpr (PAGE) return rows.row(page, tile.kv_head(), u32(key) % max(PAGE, 1));
  else return rows.row(tile.batch, tile.kv_head(), tile.key_start + key);
}

DEVICE f64 capped(f64 score) { return SOFTCAP * tanh(score / (SOFTCAP ? SOFTCAP : 1)); }
// The special-function unit's own tanh has 11 bits, and the cap would multiply its error.
DEVICE f32 capped(f32 score) {
  constexpr f32 CAP = SOFTCAP, SLOPE = 2 * op::LOG2_E / (SOFTCAP ? SOFTCAP : 1);
  return fmaf(op::reciprocal(1 + op::power_of_two(score * SLOPE)), -2 * CAP, CAP);
}

DEVICE Real minus_infinity() { return __int_as_float(0xFF800000); }

// One query's view of the keys, counted from some key.
struct Sight {
  int lowest, highest;
  const Bias* bias;
  const u8* mask;
  i64 bias_stride, mask_stride;

  DEVICE bool in_window(int key) const { return key <= highest && (LEFT < 0 || key >= lowest); }
  DEVICE bool sees(int key) const { return in_window(key) && (!MASKED || mask[key * mask_stride]); }

  // Minus infinity for a hidden key, whatever the product.
  DEVICE Real score(Real product, int key) const {
    Real score = product * Real(SCALE);
    if constexpr (SOFTCAP != 0) score = capped(score);
    if constexpr (BIASED) score += widen(in_window(key) ? bias[key * bias_stride] : Bias{});
    return sees(key) ? score : minus_infinity();
  }
};

struct Scoring {
  Strided<Bias> bias;
  Strided<u8> mask;
  int bias_rows;

  // A row past the sequence's end takes the last query's sight, so that it reads nothing out of bounds.
  DEVICE Sight sight(const Tile& tile, int row, int from_key) const {
    row = min(row, tile.queries - 1);
    return {tile.lowest(row) - from_key, tile.highest(row) - from_key,
            bias.row(tile.batch, tile.head, PACKED ? min(row, bias_rows - 1) : row) + from_key * bias.column_stride,
            mask.row(tile.batch, tile.head, row) + from_key * mask.column_stride, bias.column_stride, mask.column_stride};
  }

  // For a whole warp. Only a mask that all queries share, as padding's is, is looked at.
  template <int COUNT> DEVICE bool shows_all(const Tile& tile, int from_key) const {
    const u8* const shown = mask.row(tile.batch, tile.head, 0);
    bool all = mask.row_stride == 0;
#pragma unroll
    for (int first = 0; first < COUNT; first += 32) {
      const int key = from_key + first + threadIdx.x % 32;
      all &= mask.row_stride != 0 || key >= tile.keys || key >= from_key + COUNT || shown[key * mask.column_stride];
    }
    return __all_sync(~0u, all);
  }

  DEVICE bool hides_from_all(const Tile& tile, int key) const {
    if (mask.row_stride == 0) return !mask.row(tile.batch, tile.head, 0)[key * mask.column_stride];
#pragma unroll 1
    for (int row = 0; row < tile.queries; row++)
      if (sight(tile, row, 0).sees(key)) return false;
    return true;
  }
};
