// The main loop for FP8. Its tensor cores keep only about 14 bits as they add, so each stage's 128 of K are
// summed apart and then added in f32. Another warpgroup's wgmma fills the time that this takes.
#pragma once
#include "sm90/mainloop.cuh"

struct Unscaled {
  struct Step {
    DEVICE f32 add(f32 sum, f32 part, int, int) const { return sum + part; }
  };
  DEVICE Step load(const Tile&, int) const { return {}; }
};

// A scale for each row of x and each BLOCK rows of w, in each step.
template <int BLOCK> struct BlockScales {
  static constexpr int ROWS = SWAPPED ? WIDE / 4 : 2 * STACK;  // that a thread has sums for
  const f32 *x, *w;
  int steps, columns;

  struct Step {
    f32 x[ROWS], w;

    DEVICE f32 add(f32 sum, f32 part, int slab, int i) const {
      return fmaf(part, x[SWAPPED ? i / 4 * 2 + i % 2 : slab * 2 + i / 2 % 2] * w, sum);
    }
  };

  DEVICE Step load(const Tile& origin, int step) const {
    static_assert(BLOCK == ROW_DEPTH && BLOCK % TILE_N == 0 && PRODUCTS == 1, "a tile lies within one block of w");
    Step scales;
    scales.w = w[min(origin.column, columns - 1) / BLOCK * steps + step];
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const int row = origin.row + (SWAPPED ? wide_offset(i / 2, i % 2) : tall_offset(i / 2, i % 2));
      scales.x[i] = x[i64(min(row, origin.row_end - 1)) * steps + step];
    }
    return scales;
  }
};

template <class Scales> struct PromotedLoop {
  Scales scales;

  template <class During, class Issued>
  DEVICE void operator()(Sums& sums, Shared shared, Cursor& cursor, const Tile& tile, int member, During during,
                         Issued issued) const {
    const Factors factors(shared, member);
    const Tile origin = warp_part(tile, member, threadIdx.x / 32);
    f32 part[WIDTH / 2] = {};
    sums = {};
    auto coming = scales.load(origin, tile.first_step);
    int step = 0;
#pragma unroll 1
    do {
      const auto present = coming;
      coming = scales.load(origin, tile.first_step + min(step + 1, tile.steps - 1));
      shared.filled(cursor.stage).wait(cursor.parity);
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) {
        settle(part);
        begin_wgmma();
#pragma unroll
        for (int quarter = 0; quarter < Factors::QUARTERS; quarter++) factors.multiply(part, cursor.stage, slab, quarter, quarter > 0);
        commit_wgmma();
        if (slab == 0) during(step);
        await_wgmma<0>();
        if (slab == SLABS - 1) release(shared.drained(cursor.stage));
        settle(part);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) sums.slabs[slab][i] = present.add(sums.slabs[slab][i], part[i], slab, i);
      }
      cursor.advance();
    } while (++step < tile.steps);
    issued();
  }
};
