// A lossless w for gemv.cuh. It is the tensor cores' operand of 16 rows, so that two units take one instruction a slice.
//
// A chunk lands as [groups][PRODUCTS][TILE_N / 8] units, and DEPTH fills whole chunks once it is padded to groups.
#pragma once
#include "common/lossless.cuh"
#include "sm90/gemv.cuh"

constexpr int CHUNK_GROUPS = CHUNK / lossless::GROUP, TILE_UNITS = TILE_N / lossless::UNIT_ROWS, UNITS = PRODUCTS * TILE_UNITS;
static_assert(CHUNK_BYTES == CHUNK_GROUPS * UNITS * lossless::UNIT_BYTES);
static_assert(CHUNKS * CHUNK_GROUPS == ceil_div(DEPTH, lossless::GROUP));

struct LosslessWeights {
  lossless::Weight weights[SIBLINGS * PRODUCTS];

  // A lane has, of the row `lane / 4` in each unit, the sums for two rows of x.
  struct Sums {
    f32 twins[ceil_div(UNITS, 2)][2][4] = {};

    DEVICE void leave(int warp, int member) const {
#pragma unroll
      for (int i = 0; i < 2 * UNITS; i++) {
        const int unit = i / 2, row = threadIdx.x % 4 * 2 + i % 2, column = unit % TILE_UNITS * 8 + threadIdx.x % 32 / 4;
        const auto& [even, odd] = twins[unit / 2];
        if (i % 2 < TILE_M && row < TILE_M)
          *sum_cell(warp, unit / TILE_UNITS, member * TILE_OUTPUTS + row * TILE_N + column) = even[i % 4] + odd[i % 4];
      }
    }
  };

  // Units past the last row are not loaded, and what lies in their place reaches no stored output.
  DEVICE void load(Place at, int chunk, Stage stage) const {
    const int rows = min(TILE_N, pick(weights, at.sibling).padded_rows() - at.column);
    const int bytes = u32(rows) / lossless::UNIT_ROWS * lossless::UNIT_BYTES;
    stage.filled().arrive_expecting(CHUNK_GROUPS * PRODUCTS * bytes);
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS * PRODUCTS; i++)
      load_bytes(pick(weights, at.sibling + i % PRODUCTS).unit(at.column, chunk * CHUNK + i / PRODUCTS * lossless::GROUP), bytes,
                 stage.data() + i * TILE_UNITS * lossless::UNIT_BYTES, stage.filled(), true);
  }

  DEVICE void add(Sums& sums, const Work& work, int tile, int chunk, Stage stage) const {
#pragma unroll 1
    for (int group = 0; group < CHUNK_GROUPS; group++) {
      const u8* const units = memory + stage.index * CHUNK_BYTES + group * UNITS * lossless::UNIT_BYTES;
      const u32 lane = threadIdx.x % 32, column = chunk * CHUNK + group * lossless::GROUP + lane / 8 * 8;
      const u32 x = shared_address(X_OFFSET) + lane % TILE_M * X_PITCH + 2 * column;
#pragma unroll
      for (int first = 0; first < UNITS; first += 2) {
        u32 pairs[2][lossless::PAIRS] = {};
        decode(units, first, work, tile, pairs);
#pragma unroll
        for (int span = 0; span < lossless::SPANS; span++) {
          u32 right[4];
          load_matrices<false>(x + 2 * span * lossless::SPAN, right);
#pragma unroll
          for (int i = 0; i < 2; i++) {
            const int pair = 4 * span + 2 * i;
            const u32 left[] = {pairs[0][pair], pairs[1][pair], pairs[0][pair + 1], pairs[1][pair + 1]};
            multiply(sums.twins[first / 2][i], left, right + 2 * i);
          }
        }
      }
    }
  }

  // The unit `first`, and the next if there is one.
  DEVICE void decode(const u8* units, int first, const Work& work, int tile, u32 (&pairs)[2][lossless::PAIRS]) const {
    lossless::Lane lanes[2];
    lossless::Trailer both{0};
#pragma unroll
    for (int i = 0; i < min(2, UNITS - first); i++) {
      lanes[i].read(units + (first + i) * lossless::UNIT_BYTES);
      lanes[i].scale(0, pairs[i]);
      both.bits |= lanes[i].trailer.bits;
    }
    if (__builtin_expect(__all_sync(~0u, both.is_plain()), true)) return;
#pragma unroll
    for (int i = 0; i < min(2, UNITS - first); i++) {
      const lossless::Weight weight = pick(weights, work.place(tile).sibling + (first + i) / TILE_UNITS);
      lanes[i].trailer.mend(weight.header(), threadIdx.x % 4, 0, pairs[i]);
    }
    __syncwarp();
  }
};
