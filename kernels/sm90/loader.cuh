// The producer: one thread that keeps the ring of stages filled.
#pragma once
#include "common/overlap.cuh"
#include "sm90/schedule.cuh"
#include "sm90/tma.cuh"

struct Loader {
  const TensorMap& x;
  const TensorMap* w[PRODUCTS];
  int w_prefetch;  // steps of w, beyond the ring, to bring into L2 while the previous kernel runs
  int w_rolling;   // whether that lead is kept up afterwards
  int x_prefetch;  // steps of x likewise, for each block; none if the previous kernel writes x

  // Blocks that need the same rows each load a part, for all of them.
  DEVICE static Corner x_corner(const Schedule& schedule, Tile tile, int step) {
    const int row = tile.row + schedule.rank % CLUSTER_N * (TILE_M / CLUSTER_N);
    return {(schedule.first_step + step) * STEP_DEPTH, row, 0};
  }
  DEVICE static Corner w_corner(const Schedule& schedule, Tile tile, int step) {
    const int row = tile.column + schedule.rank % CLUSTER_M * (TILE_N / CLUSTER_M), at = schedule.first_step + step;
    return W_TILED ? Corner{0, row, at} : Corner{at * STEP_DEPTH, row, 0};
  }

  DEVICE void prefetch_descriptors() const {
    x.prefetch_descriptor();
#pragma unroll
    for (int p = 0; p < PRODUCTS; p++) w[p]->prefetch_descriptor();
  }

  DEVICE void run(Shared shared, const Schedule& schedule) const {
    const u64 x_policy = cache_policy(false), w_policy = cache_policy(schedule.row_tiles == 1);
    Tile tile = schedule.tile(schedule.first);
    const auto load_x = [&](int stage, int step) {
      const u32 part = shared.x(stage) + schedule.rank % CLUSTER_N * (X_BYTES / CLUSTER_N);
      x.load<CLUSTER_N>(x_corner(schedule, tile, step), part, shared.filled(stage), x_policy);
    };
    const auto load_w = [&](int stage, int step) {
      const u32 part = shared.w(stage) + schedule.rank % CLUSTER_M * (W_BYTES / CLUSTER_M);
      shared.filled(stage).arrive_expecting(STAGE_BYTES);
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++)
        w[p]->load<CLUSTER_M>(w_corner(schedule, tile, step), part + p * W_BYTES, shared.filled(stage), w_policy);
    };
    const auto prefetch_w = [&](int step) {
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++) w[p]->prefetch(w_corner(schedule, tile, step));
    };
    const auto leads = [&] { return tile.row < TILE_M * CLUSTER_M; };  // one row of tiles prefetches for all

    // Weights do not depend on the previous kernel, so memory need not idle while that one ends.
    const int early = W_CONSTANT ? min(STAGES, schedule.steps) : 0;
#pragma unroll 1
    for (int step = 0; step < early; step++) load_w(step, step);
#pragma unroll 1
    for (int i = 0, step = tile.column / (TILE_N * CLUSTER_N); i < x_prefetch && step < schedule.steps; i++) {
      x.prefetch(x_corner(schedule, tile, step));
      step += schedule.column_tiles;
    }
    if (leads())
#pragma unroll 1
      for (int step = early; step < min(early + w_prefetch, schedule.steps); step++) prefetch_w(step);
    await_previous_kernel();
    for (int step = 0; step < early; step++) load_x(step, step);

    Cursor cursor;
    cursor.skip(early);
    int step = early;
    for (u32 index = schedule.first;;) {
      const int prefetched_until = w_rolling && leads() ? schedule.steps - w_prefetch : 0;
#pragma unroll 1
      for (; step < schedule.steps; step++, cursor.advance()) {
        shared.drained(cursor.stage).wait(cursor.parity ^ 1);
        load_w(cursor.stage, step);
        load_x(cursor.stage, step);
        if (step < prefetched_until) prefetch_w(step + w_prefetch);
      }
      index += schedule.stride;
      if (!PERSISTENT || index >= schedule.end) break;
      tile = schedule.tile(index);
      step = 0;
    }
    // The other block arrives on this one's barriers, so this one must not exit before its last arrival.
    if constexpr (MULTICAST > 1)
      for (int i = 0; i < STAGES; i++, cursor.advance()) shared.drained(cursor.stage).wait(cursor.parity ^ 1);
  }
};
