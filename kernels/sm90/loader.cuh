// The producer: one thread that keeps the ring of stages filled.
#pragma once
#include "common/overlap.cuh"
#include "sm90/schedule.cuh"
#include "sm90/tma.cuh"

struct Loader {
  const TensorMap& x;
  const TensorMap& x_tail;  // its box has only the rows of x's last, partial box
  const TensorMap* w[PRODUCTS];
  int w_prefetch;  // steps of w, beyond the ring, to bring into L2 while the previous kernel runs
  int x_prefetch;  // steps of x likewise, for each block; none if the previous kernel writes x
  int tail, flat, stagger, once;

  DEVICE void prefetch_descriptors() const {
    x.prefetch_descriptor();
    if (tail) x_tail.prefetch_descriptor();
#pragma unroll
    for (int p = 0; p < PRODUCTS; p++) w[p]->prefetch_descriptor();
  }

  DEVICE void run(Shared shared, const Schedule& schedule, int rows, int columns) const {
    // Blocks that need the same rows each load a part, for all of them.
    constexpr int X_ROWS = TILE_M / CLUSTER_N, W_ROWS = TILE_N / CLUSTER_M;
    const int x_part = schedule.rank % CLUSTER_N * X_ROWS, w_part = schedule.rank % CLUSTER_M * W_ROWS;
    const bool read_once = once && schedule.row_tiles == 1;
    Tile tile;
    int rotation, x_rows, bytes;
    const auto locate = [&](u32 index) {
      tile = schedule.tile(index);
      rotation = stagger ? u32(tile.column / (TILE_N * CLUSTER_N) * stagger) % schedule.steps : 0;
      x_rows = tail ? rows - tile.row - x_part : X_ROWS;
      bytes = tail ? STAGE_BYTES - (TILE_M - max(0, min(rows - tile.row, TILE_M))) * ROW_BYTES : STAGE_BYTES;
    };
    locate(schedule.first);
    const auto depth = [&](int step) {
      const int turned = step + rotation;
      return schedule.first_step + (turned < schedule.steps ? turned : turned - schedule.steps);
    };
    const auto x_corner = [&](int step) { return Corner{depth(step) * STEP_DEPTH, tile.row + x_part, 0}; };
    const auto w_corner = [&](int step) {
      const int row = tile.column + w_part;
      if (!W_TILED) return Corner{depth(step) * STEP_DEPTH, row, 0};
      return flat ? Corner{0, depth(step) * columns + row, 0} : Corner{0, row, depth(step)};
    };
    const auto load_x = [&](int stage, int step) {
      const TensorMap& map = x_rows < X_ROWS ? x_tail : x;
      if (x_rows > 0) map.load<CLUSTER_N>(x_corner(step), shared.x(stage) + x_part * ROW_BYTES, shared.filled(stage));
    };
    const auto load_w = [&](int stage, int step) {
      shared.filled(stage).arrive_expecting(bytes);
#pragma unroll
      for (int p = 0; p < PRODUCTS; p++) {
        const u32 destination = shared.w(stage) + p * W_BYTES + w_part * ROW_BYTES;
        w[p]->load<CLUSTER_M>(w_corner(step), destination, shared.filled(stage), read_once);
      }
    };

    // Weights do not depend on the previous kernel, so memory need not idle while that one ends.
    const int early = W_CONSTANT ? min(STAGES, schedule.steps) : 0;
#pragma unroll 1
    for (int step = 0; step < early; step++) load_w(step, step);
#pragma unroll 1
    for (int i = 0, step = tile.column / (TILE_N * CLUSTER_N); i < x_prefetch && step < schedule.steps; i++) {
      x.prefetch(Corner{(schedule.first_step + step) * STEP_DEPTH, tile.row + x_part, 0});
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
      locate(index);
      step = 0;
    }
    // The other block arrives on this one's barriers, so this one must not exit before its last arrival.
    if constexpr (MULTICAST > 1)
      for (int i = 0; i < STAGES; i++, cursor.advance()) shared.drained(cursor.stage).wait(cursor.parity ^ 1);
  }
};
