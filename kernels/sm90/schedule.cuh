// Which tiles, and which part of K, a block computes.
#pragma once
#include "sm90/layout.cuh"

struct Tile { int row, column; };

struct Schedule {
  int rank;                     // in the cluster
  int row_tiles, column_tiles;  // counted in whole clusters
  int band;                     // row tiles that sweep the columns together, so that L2 holds their x
  u32 first, stride, end;       // this block's tiles
  int first_step, steps;        // its share of K; shares differ by at most one step

  DEVICE Schedule(int rows, int columns, int all_steps, int band)
      : rank(blockIdx.x % CLUSTER),
        row_tiles(ceil_div(rows, TILE_M * CLUSTER_M)),
        column_tiles(ceil_div(columns, TILE_N * CLUSTER_N)),
        band(min(band, row_tiles)),
        first(blockIdx.x / CLUSTER),
        stride(gridDim.x / CLUSTER),
        end(row_tiles * column_tiles),
        first_step(SPLIT > 1 ? all_steps * rank / SPLIT : 0),
        steps(SPLIT > 1 ? all_steps * (rank + 1) / SPLIT - first_step : all_steps) {}

  DEVICE Tile tile(u32 index) const {
    const u32 sweep = index / (band * column_tiles), within = index % (band * column_tiles);
    const u32 height = min(band, row_tiles - int(sweep * band));
    const int row = sweep * band + within % height, along = within / height;
    // Odd sweeps run backwards, and so start on the weights that the last one left in L2.
    const int column = sweep % 2 ? column_tiles - 1 - along : along;
    return {(row * CLUSTER_M + rank % CLUSTER_M) * TILE_M, (column * CLUSTER_N + rank % CLUSTER_N) * TILE_N};
  }
};
