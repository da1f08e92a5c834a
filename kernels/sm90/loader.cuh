// The producer: one thread that keeps the ring of stages filled from two operands, as matrices.cuh has them.
#pragma once
#include "common/overlap.cuh"
#include "sm90/tile.cuh"

template <class X, class W> struct Loader {
  X x;
  W w;
  int w_prefetch;  // steps of w, beyond the ring, to bring into L2 while the previous kernel runs
  int x_prefetch;  // steps of x likewise, for each block; none if an earlier kernel writes x

  DEVICE void prefetch_descriptors() const { x.prefetch_descriptors(), w.prefetch_descriptors(); }

  // All blocks walk K in the same order: requests for one line that arrive together are served as one.
  template <class Schedule> DEVICE void run(Shared shared, const Schedule& schedule) const {
    Tile tile = schedule.tile(first_tile());
    const auto load_x = [&](int stage, int step) {
      if (!tile.idle()) x.load(tile, tile.first_step + step, shared.x(stage), shared.filled(stage));
    };
    const auto load_w = [&](int stage, int step) {
      shared.filled(stage).arrive_expecting(tile.idle() ? 0 : x.bytes(tile) + w.bytes(tile));
      if (!tile.idle()) w.load(tile, tile.first_step + step, shared.w(stage), shared.filled(stage));
    };

    // Weights do not depend on the previous kernel, so memory need not idle while that one ends.
    const int early = W_CONSTANT ? min(STAGES, tile.steps) : 0;
#pragma unroll 1
    for (int step = 0; step < early; step++) load_w(step, step);
#pragma unroll 1
    for (int i = 0, step = tile.column / (TILE_N * CLUSTER_N); i < x_prefetch && step < tile.steps; i++) {
      x.prefetch(tile, tile.first_step + step);
      step += schedule.column_tiles;
    }
    if (W_CONSTANT && tile.row < TILE_M * CLUSTER_M)  // one row of tiles prefetches for all
#pragma unroll 1
      for (int step = early; step < min(early + w_prefetch, tile.steps); step++) w.prefetch(tile, tile.first_step + step);
    await_previous_kernel();
#pragma unroll 2
    for (int step = 0; step < early; step++) load_x(step, step);

    Cursor cursor;
    cursor.skip(early);
    int step = early;
    for (u32 index = first_tile();;) {
#pragma unroll 1
      for (; step < tile.steps; step++, cursor.advance()) {
        shared.drained(cursor.stage).wait(cursor.parity ^ 1);
        load_w(cursor.stage, step);
        load_x(cursor.stage, step);
      }
      index += tile_stride();
      if (!PERSISTENT || index >= schedule.end) break;
      tile = schedule.tile(index);
      step = 0;
    }
    // The other block arrives on this one's barriers, so this one must not exit before its last arrival.
    if constexpr (MULTICAST > 1)
      for (int i = 0; i < STAGES; i++, cursor.advance()) shared.drained(cursor.stage).wait(cursor.parity ^ 1);
  }
};
template <class X, class W> Loader(X, W, int, int) -> Loader<X, W>;
