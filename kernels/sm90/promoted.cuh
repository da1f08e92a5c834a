// The main loop for FP8. Its tensor cores keep only about 14 bits as they add, so each stage's 128 of K are
// summed apart and then added in f32. Another warpgroup's wgmma fills the time that this takes.
#pragma once
#include "sm90/mainloop.cuh"

// A reader's `advance(step)` makes ready what `add` needs in that step.
struct Unscaled {
  struct Reader {
    DEVICE Reader(const Unscaled&, const Tile&) {}
    DEVICE void advance(int) {}
    DEVICE f32 add(f32 sum, f32 part, int, int) const { return sum + part; }
  };
};

// A scale for each row of x and each BLOCK rows of w, in each step.
template <int BLOCK> struct BlockScales {
  const f32 *x, *w;
  int steps, columns;

  // Four lanes that have sums for the same rows load the scales of four steps, one each, four steps ahead.
  struct Reader {
    static_assert(BLOCK == ROW_DEPTH && BLOCK % TILE_N == 0 && PRODUCTS == 1, "a tile lies within one block of w");
    static constexpr int ROWS = SWAPPED ? WIDE / 4 : 2 * STACK, LANE_STRIDE = SWAPPED ? 4 : 1;
    const BlockScales& scales;
    const Tile& origin;
    f32 coming[ROWS], coming_w, held[ROWS] = {}, present[ROWS] = {};

    DEVICE Reader(const BlockScales& scales, const Tile& origin) : scales(scales), origin(origin) { load(0); }

    DEVICE void load(int first) {
      const int step = origin.first_step + min(first + int(threadIdx.x / LANE_STRIDE % 4), origin.steps - 1);
      coming_w = scales.w[min(origin.column, scales.columns - 1) / BLOCK * scales.steps + step];
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        const int row = origin.row + (SWAPPED ? wide_offset(i / 2, i % 2) : tall_offset(i / 2, i % 2));
        coming[i] = scales.x[u64(u32(min(row, origin.row_end - 1))) * u32(scales.steps) + step];
      }
    }

    DEVICE void advance(int step) {
      if (step % 4 == 0) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) held[i] = coming[i] * coming_w;
        load(step + 4);
      }
      const int lane = (threadIdx.x & ~(3 * LANE_STRIDE)) + step % 4 * LANE_STRIDE;
#pragma unroll
      for (int i = 0; i < ROWS; i++) present[i] = __shfl_sync(~0u, held[i], lane);
    }

    DEVICE f32 add(f32 sum, f32 part, int slab, int i) const {
      return fmaf(part, present[SWAPPED ? i / 4 * 2 + i % 2 : slab * 2 + i / 2 % 2], sum);
    }
  };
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
    typename Scales::Reader reader(scales, origin);
    int step = 0;
    shared.filled(cursor.stage).mark_first_fill(cursor.parity);
#pragma unroll 1
    do {
      shared.filled(cursor.stage).wait(cursor.parity);
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) {
        settle(part);
        begin_wgmma();
#pragma unroll
        for (int quarter = 0; quarter < Factors::QUARTERS; quarter++) factors.multiply(part, cursor.stage, slab, quarter, quarter > 0);
        commit_wgmma();
        if (slab == 0) reader.advance(step), during(step);
        await_wgmma<0>();
        if (slab == SLABS - 1) release(shared.drained(cursor.stage));
        settle(part);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) sums.slabs[slab][i] = reader.add(sums.slabs[slab][i], part[i], slab, i);
      }
      cursor.advance();
    } while (++step < tile.steps);
    issued();
  }
};
