// The producers: two threads that keep the ring of stages filled, each from one operand of matrices.cuh.
// One thread alone could not work out addresses as fast as a small tile takes its steps.
#pragma once
#include "common/overlap.cuh"
#include "sm90/tile.cuh"

constexpr int PRODUCERS = 2;

// When the next launch may start. Launches that start at once can pile up on the multiprocessors that the
// one before left idle; later, each finds one free place on every multiprocessor.
enum Trigger { AT_ONCE, AFTER_WAITING, AFTER_LOADING };

// What a launch does while the previous one still runs. All but `scouts` count steps.
struct Overlap {
  // Of w, to load before the wait. TMA serves in order, so in a block that starts late more would delay x.
  int early;
  int w_prefetch, x_prefetch;  // to bring into L2 beyond those
  // The grid's first `scouts` blocks take no tile. They start on multiprocessors that the previous kernel
  // leaves idle, bring the first `scouted` steps of every other block into L2, and exit.
  u32 scouts;
  int scouted, trigger;
};

template <class Operand> DEVICE void prefetch(const Operand& operand, const Tile& tile, int step, int end, int stride = 1) {
#pragma unroll 1
  for (; step < min(end, tile.steps) && !tile.idle(); step += stride) operand.prefetch(tile, tile.first_step + step);
}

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
  TIMELINE_PHASE("first loads");
#pragma unroll 1
  do load(step);
  while (++step < min(min(early, STAGES), tile.steps));
  pause(step);
  TIMELINE_PHASE("main loop");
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
  Overlap overlap;

  template <class Schedule> DEVICE void scout(const Schedule& schedule, Share share, int warp) const {
    constexpr int WARPS = THREADS / 32;
    for (u32 index = blockIdx.x / CLUSTER * WARPS + warp; index < share.stride; index += overlap.scouts / CLUSTER * WARPS) {
      if constexpr (Schedule::trimmed())
        if (index >= schedule.end) return;
      const Tile tile = schedule.tile(index);
      if (W_CONSTANT && tile.row < TILE_M * CLUSTER_M) prefetch(w, tile, 0, overlap.scouted);
      if (X_GIVEN && tile.column < TILE_N * CLUSTER_N) prefetch(x, tile, 0, overlap.scouted);
    }
  }

  // The blocks of a row of tiles share x's prefetch out, but each takes at least one step.
  DEVICE void approach_x(const Tile& tile, int column_tiles) const {
    if (!X_GIVEN || !overlap.x_prefetch) return;
    const u32 place = u32(tile.column) / (TILE_N * CLUSTER_N), steps = min(overlap.x_prefetch, tile.steps);
    prefetch(x, tile, place - quotient(place, steps) * steps, overlap.x_prefetch, column_tiles);
  }

  template <class Schedule> DEVICE void load_x(Shared shared, const Schedule& schedule, Share share, const Tile& tile) const {
    TIMELINE_ROLE("producer of x");
    await_previous_kernel();
    if (overlap.trigger == AFTER_WAITING) allow_next_kernel();
    Cursor cursor = produce(x, 0, shared, schedule, share, tile, STAGES, [](int) {});
    if (overlap.trigger == AFTER_LOADING) allow_next_kernel();
    if constexpr (MULTICAST > 1) TIMELINE_PHASE("drain");
    // The other blocks arrive on this one's barriers, so this one must not exit before their last arrival.
    if constexpr (MULTICAST > 1)
#pragma unroll 1
      for (int i = 0; i < STAGES; i++, cursor.advance()) shared.drained(cursor.stage).wait(cursor.parity ^ 1);
  }

  // Weights do not depend on the previous kernel, so memory need not idle while that one ends.
  template <class Schedule> DEVICE void load_w(Shared shared, const Schedule& schedule, Share share, const Tile& tile) const {
    TIMELINE_ROLE("producer of w");
    if constexpr (!W_CONSTANT) await_previous_kernel();
    produce(w, X_BYTES, shared, schedule, share, tile, overlap.early, [&](int loaded) {
      if constexpr (W_CONSTANT && !Schedule::TABULATED)
        prefetch(w, tile, loaded + tile.row / (TILE_M * CLUSTER_M), loaded + overlap.w_prefetch, schedule.row_tiles);
      if (overlap.early < STAGES) await_previous_kernel();
    });
  }
};
template <class X, class W> Loader(X, W, Overlap) -> Loader<X, W>;
