// The producers: two threads that keep the ring of stages filled, each from one operand of matrices.cuh.
// One thread alone could not work out addresses as fast as a small tile takes its steps.
#pragma once
#include "common/overlap.cuh"
#include "sm90/tile.cuh"

constexpr int PRODUCERS = 2;

// Loads an operand at `offset` in each stage, and calls `filled(steps)` once it has first gone round the ring.
// All blocks walk K in the same order: requests for one line that arrive together are served as one.
template <class Operand, class Schedule, class Filled>
DEVICE Cursor produce(const Operand& operand, u32 offset, Shared shared, const Schedule& schedule, Tile tile, Filled filled) {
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
  for (u32 index = first_tile();; step = 0) {
#pragma unroll 1
    for (; step < tile.steps; step++) {
      shared.drained(cursor.stage).wait(cursor.parity ^ 1);
      load(step);
    }
    index += tile_stride();
    if (!PERSISTENT || index >= schedule.end) return cursor;
    tile = schedule.tile(index);
  }
}

template <class X, class W> struct Loader {
  X x;
  W w;
  int w_prefetch;  // steps of w, beyond the ring, to bring into L2 while the previous kernel runs
  int x_prefetch;  // steps of x likewise, for each block; none if an earlier kernel writes x

  template <class Schedule> DEVICE void load_x(Shared shared, const Schedule& schedule) const {
    const Tile tile = schedule.tile(first_tile());
#pragma unroll 1
    for (int i = 0, step = tile.column / (TILE_N * CLUSTER_N); i < x_prefetch && step < tile.steps && !tile.idle(); i++) {
      x.prefetch(tile, tile.first_step + step);
      step += schedule.column_tiles;
    }
    await_previous_kernel();
    Cursor cursor = produce(x, 0, shared, schedule, tile, [](int) {});
    // The other block arrives on this one's barriers, so this one must not exit before its last arrival.
    if constexpr (MULTICAST > 1)
#pragma unroll 1
      for (int i = 0; i < STAGES; i++, cursor.advance()) shared.drained(cursor.stage).wait(cursor.parity ^ 1);
  }

  // Weights do not depend on the previous kernel, so memory need not idle while that one ends.
  template <class Schedule> DEVICE void load_w(Shared shared, const Schedule& schedule) const {
    const Tile tile = schedule.tile(first_tile());
    if constexpr (!W_CONSTANT) await_previous_kernel();
    produce(w, X_BYTES, shared, schedule, tile, [&](int loaded) {
      if (W_CONSTANT && tile.row < TILE_M * CLUSTER_M)  // one row of tiles prefetches for all
#pragma unroll 1
        for (int step = loaded; step < min(loaded + w_prefetch, tile.steps); step++) w.prefetch(tile, tile.first_step + step);
    });
  }
};
template <class X, class W> Loader(X, W, int, int) -> Loader<X, W>;
