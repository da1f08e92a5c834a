// The producers: two threads that keep the ring of stages filled, each from one operand of matrices.cuh.
// One thread alone could not work out addresses as fast as a small tile takes its steps.
#pragma once
#include "common/overlap.cuh"
#include "sm90/tile.cuh"

constexpr int PRODUCERS = 2;

// Loads an operand at `offset` in each stage, and calls `filled(steps)` once it has first gone round the ring.
// All blocks walk K in the same order: requests for one line that arrive together are served as one.
template <class Operand, class Schedule, class Filled>
DEVICE Cursor produce(const Operand& operand, u32 offset, Shared shared, const Schedule& schedule, Share share, Tile tile,
                      Filled filled) {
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
  while (++step < min(STAGES, tile.steps));
  filled(step);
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
  int scouted, trigger, linger;

  template <class Operand> DEVICE static void prefetch(const Operand& operand, const Tile& tile, int from, int to) {
#pragma unroll 1
    for (int step = from; step < min(to, tile.steps) && !tile.idle(); step++) operand.prefetch(tile, tile.first_step + step);
  }

  template <class Schedule> DEVICE void scout(const Schedule& schedule, int warp) const {
    constexpr int WARPS = THREADS / 32;
    for (u32 index = blockIdx.x / CLUSTER * WARPS + warp; index < Share(scouts).stride; index += scouts / CLUSTER * WARPS) {
      const Tile tile = schedule.tile(index);
      if (W_CONSTANT && tile.row < TILE_M * CLUSTER_M) prefetch(w, tile, 0, scouted);
      if (x_prefetch && tile.column < TILE_N * CLUSTER_N) prefetch(x, tile, 0, scouted);
    }
    if (linger) {
      await_previous_kernel();
      allow_next_kernel();
      for (const long long start = clock64(); clock64() - start < linger;) __nanosleep(200);
    }
  }

  template <class Schedule> DEVICE void load_x(Shared shared, const Schedule& schedule, Share share) const {
    const Tile tile = schedule.tile(share.first);
#pragma unroll 1
    for (int i = 0, step = tile.column / (TILE_N * CLUSTER_N); i < x_prefetch && step < tile.steps && !tile.idle(); i++) {
      x.prefetch(tile, tile.first_step + step);
      step += schedule.column_tiles;
    }
    await_previous_kernel();
    if (trigger == 1) allow_next_kernel();
    Cursor cursor = produce(x, 0, shared, schedule, share, tile, [](int) {});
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
    produce(w, X_BYTES, shared, schedule, share, tile, [&](int loaded) {
      if (W_CONSTANT && tile.row < TILE_M * CLUSTER_M) prefetch(w, tile, loaded, loaded + w_prefetch);  // for all rows
    });
  }
};
template <class X, class W> Loader(X, W, int, int, u32, int, int, int) -> Loader<X, W>;
