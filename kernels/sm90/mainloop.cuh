// The main loop, with both operands in shared memory. Needs `wgmma(sums, slab, wide, accumulate)`.
#pragma once
#include "sm90/sums.cuh"

// A warpgroup's view of the stages.
struct Factors {
  static constexpr bool SLAB_TRANSPOSED = SWAPPED ? W_TRANSPOSED : X_TRANSPOSED;
  static constexpr bool WIDE_TRANSPOSED = SWAPPED ? X_TRANSPOSED : W_TRANSPOSED;
  static constexpr int QUARTERS = 4;  // of a stage's K, one for each wgmma
  static_assert(X_BYTES == TILE_M * ROW_BYTES && W_BYTES == TILE_N * ROW_BYTES && W_BYTES / CLUSTER_M % 1024 == 0);
  u64 slabs, wide;

  DEVICE Factors(Shared shared, int member)
      : slabs(operand_descriptor<SLAB_TRANSPOSED>((SWAPPED ? shared.w(0) : shared.x(0)) + member * STACK * 64 * ROW_BYTES)),
        wide(operand_descriptor<WIDE_TRANSPOSED>(SWAPPED ? shared.x(0) : shared.w(0))) {}

  DEVICE void multiply(Sum (&sums)[WIDTH / 2], u32 stage, int slab, int quarter, bool accumulate) const {
    const auto along = [&](bool transposed) { return quarter * (transposed ? 16 * ROW_BYTES : 32); };
    const u32 offset = stage * (STAGE_BYTES / 16);
    const int down = slab / STACK * W_BYTES + slab % STACK * 64 * ROW_BYTES;
    wgmma(sums, slabs + offset + (down + along(SLAB_TRANSPOSED)) / 16, wide + offset + along(WIDE_TRANSPOSED) / 16, accumulate);
  }
};

template <class Factors> struct LoopOver {
  template <class During, class Issued>
  DEVICE void operator()(Sums& sums, Shared shared, Cursor& cursor, const Tile& tile, int member, During during,
                         Issued issued) const {
    const Factors factors(shared, member);
    u32 in_use = 0;
    int step = 0;
    shared.filled(cursor.stage).mark_first_fill(cursor.parity);
#pragma unroll 1
    do {
      shared.filled(cursor.stage).wait(cursor.parity);
      begin_wgmma();
#pragma unroll
      for (int quarter = 0; quarter < Factors::QUARTERS; quarter++)
#pragma unroll
        for (int i = 0; i < SLABS; i++) factors.multiply(sums.slabs[i], cursor.stage, i, quarter, quarter > 0 || step > 0);
      commit_wgmma();
      await_wgmma<1>();
      release(shared.drained(in_use), step > 0);
      during(step);
      in_use = cursor.stage;
      cursor.advance();
    } while (++step < tile.steps);
    issued();
    sums.finish(shared.drained(in_use));
  }
};
using MainLoop = LoopOver<Factors>;
