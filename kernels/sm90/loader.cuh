// The producers: two threads that keep the ring of stages filled, each from one operand of matrices.cuh.
// One thread alone could not work out addresses as fast as a small tile takes its steps.
#pragma once
#include "common/overlap.cuh"
#include "sm90/tile.cuh"

constexpr int PRODUCERS = 2;

// Loads an operand at `offset` in each stage, and calls `pause(steps)` after the first `early` steps.
// All blocks walk K in the same order: requests for one line that arrive together are served as one.
template <class Operand, class Schedule, class Pause>
DEVICE Cursor produce(const Operand& operand, u32 offset, Shared shared, const Schedule& schedule, Share share, Tile tile,
                      int early, Pause pause) {
  Cursor cursor;
  const auto load = [&](int step) {
    const Barrier landed = shared.filled(cursor.stage);
    landed.arrive_expecting(tile.idle() ? 0 : operand.bytes(tile));
    if (!tile.idle()) operand.load(tile, tile.first_step + step, shared.x(cursor.stage) + offset, landed);
    cursor.advance();
  };
  int step = 0;
#pragma unroll 1
  do load(step);
  while (++step < min(min(early, STAGES), tile.steps));
  pause(step);
  for (u32 index = share.first;; step = 0) {
#pragma unroll 1
    for (; step < tile.steps; step++) {
      shared.drained(cursor.stage).wait(cursor.parity ^ 1);
      load(step);
    }
    index += share.stride;
    if (!PERSISTENT || index >= schedule.end) return cursor;
    tile = schedule.tile(index);
  }
}

template <class X, class W> struct Loader {
  X x;
  W w;
  int w_prefetch;  // steps of w, beyond the ring, to bring into L2 while the previous kernel runs
  int x_prefetch;  // steps of x likewise, for each block; none if an earlier kernel writes x
  // The grid's first `scouts` blocks start early, on multiprocessors that the previous kernel leaves idle.
  // They bring the first `scouted` steps of every other block into L2, and exit.
  u32 scouts;
  int scouted, trigger, early;

  template <class Operand> DEVICE static void prefetch(const Operand& operand, const Tile& tile, int step, int end, int stride = 1) {
#pragma unroll 1
    for (; step < min(end, tile.steps) && !tile.idle(); step += stride) operand.prefetch(tile, tile.first_step + step);
  }

  template <class Schedule> DEVICE void scout(const Schedule& schedule, int warp) const {
    constexpr int WARPS = THREADS / 32;
    for (u32 index = blockIdx.x / CLUSTER * WARPS + warp; index < Share(scouts).stride; index += scouts / CLUSTER * WARPS) {
      const Tile tile = schedule.tile(index);
      if (W_CONSTANT && tile.row < TILE_M * CLUSTER_M) prefetch(w, tile, 0, scouted);
      if (X_GIVEN && tile.column < TILE_N * CLUSTER_N) prefetch(x, tile, 0, scouted);
    }
  }

  template <class Schedule> DEVICE void load_x(Shared shared, const Schedule& schedule, Share share) const {
    const Tile tile = schedule.tile(share.first);
    // The blocks of a row of tiles share the prefetch out. Each takes at least one step, since its first
    // access to a page is slow.
    if (X_GIVEN && x_prefetch) {
      const int first = tile.column / (TILE_N * CLUSTER_N) % min(x_prefetch, tile.steps);
      prefetch(x, tile, first, x_prefetch, schedule.column_tiles);
    }
    await_previous_kernel();
    if (trigger == 1) allow_next_kernel();
    Cursor cursor = produce(x, 0, shared, schedule, share, tile, STAGES, [](int) {});
    if (trigger == 2) allow_next_kernel();
    // The other block arrives on this one's barriers, so this one must not exit before its last arrival.
    if constexpr (MULTICAST > 1)
#pragma unroll 1
      for (int i = 0; i < STAGES; i++, cursor.advance()) shared.drained(cursor.stage).wait(cursor.parity ^ 1);
  }

  // Weights do not depend on the previous kernel, so memory need not idle while that one ends.
  template <class Schedule> DEVICE void load_w(Shared shared, const Schedule& schedule, Share share) const {
    const Tile tile = schedule.tile(share.first);
    if constexpr (!W_CONSTANT) await_previous_kernel();
    produce(w, X_BYTES, shared, schedule, share, tile, early, [&](int loaded) {
      if constexpr (W_CONSTANT)
        prefetch(w, tile, loaded + tile.row / (TILE_M * CLUSTER_M), loaded + w_prefetch, schedule.row_tiles);
      if (early < STAGES) await_previous_kernel();
    });
  }
};
template <class X, class W> Loader(X, W, int, int, u32, int, int, int) -> Loader<X, W>;
