// The producer: one thread that keeps the ring of stages filled. Needs Rows, from rows.cuh or im2col.cuh.
#pragma once
#include "common/overlap.cuh"
#include "sm90/schedule.cuh"
#include "sm90/tma.cuh"

// Blocks that need the same rows each load a part, for all of them.
constexpr int X_ROWS = TILE_M / CLUSTER_N, W_ROWS = TILE_N / CLUSTER_M;

struct Loader {
  const TensorMap& x;
  // TMA fills rows past the end with zeros far more slowly than it loads real ones. So the last box of x
  // has a map of its own, with only its real rows. The stale rows after them reach no stored output.
  const TensorMap& x_tail;
  const TensorMap* w[PRODUCTS];
  int w_prefetch;  // steps of w, beyond the ring, to bring into L2 while the previous kernel runs
  int x_prefetch;  // steps of x likewise, for each block; none if an earlier kernel writes x

  DEVICE void prefetch_descriptors() const {
    x.prefetch_descriptor();
    x_tail.prefetch_descriptor();
#pragma unroll
    for (int p = 0; p < PRODUCTS; p++) w[p]->prefetch_descriptor();
  }

  // All blocks walk K in the same order: requests for one line that arrive together are served as one.
  DEVICE void run(Shared shared, const Schedule& schedule, int rows) const {
    const int x_part = schedule.rank % CLUSTER_N * X_ROWS, w_part = schedule.rank % CLUSTER_M * W_ROWS;
    Tile tile = schedule.tile(schedule.first);
    const auto w_corner = [&](int step) {
      const int row = tile.column + w_part, at = schedule.first_step + step;
      return W_TILED ? Corner{0, row, at} : Corner{at * STEP_DEPTH, row, 0};
    };
    const auto load_x = [&](int stage, int step) {
      const int left = rows - tile.row - x_part;
      if (left <= 0) return;
      Rows::load<CLUSTER_N>(left < X_ROWS ? x_tail : x, tile.row + x_part, schedule.first_step + step,
                            shared.x(stage) + x_part * ROW_BYTES, shared.filled(stage));
    };
    const auto load_w = [&](int stage, int step) {
      shared.filled(stage).arrive_expecting(max(0, min(rows - tile.row, TILE_M)) * ROW_BYTES + PRODUCTS * W_BYTES);
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++) {
        const u32 destination = shared.w(stage) + p * W_BYTES + w_part * ROW_BYTES;
        w[p]->load<CLUSTER_M>(w_corner(step), destination, shared.filled(stage), schedule.row_tiles == 1);
      }
    };

    // Weights do not depend on the previous kernel, so memory need not idle while that one ends.
    const int early = W_CONSTANT ? min(STAGES, schedule.steps) : 0;
#pragma unroll 1
    for (int step = 0; step < early; step++) load_w(step, step);
#pragma unroll 1
    for (int i = 0, step = tile.column / (TILE_N * CLUSTER_N); i < x_prefetch && step < schedule.steps; i++) {
      Rows::prefetch(x, tile.row + x_part, schedule.first_step + step);
      step += schedule.column_tiles;
    }
    if (tile.row < TILE_M * CLUSTER_M)  // one row of tiles prefetches for all
#pragma unroll 1
      for (int step = early; step < min(early + w_prefetch, schedule.steps); step++)
#pragma unroll
        for (int p = 0; p < PRODUCTS; p++) w[p]->prefetch(w_corner(step));
    await_previous_kernel();
#pragma unroll 2
    for (int step = 0; step < early; step++) load_x(step, step);

    Cursor cursor;
    cursor.skip(early);
    int step = early;
    for (u32 index = schedule.first;;) {
#pragma unroll 1
      for (; step < schedule.steps; step++, cursor.advance()) {
        shared.drained(cursor.stage).wait(cursor.parity ^ 1);
        load_w(cursor.stage, step);
        load_x(cursor.stage, step);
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
