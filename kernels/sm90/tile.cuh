// One block's part of the work at a time. A schedule, from grid.cuh or groups.cuh, deals the tiles out.
//
// A schedule has `end`, its count of tiles, and `tile(index)`; a TABULATED one only once all threads have
// called `tabulate(shared)`. Any other says by `trimmed()` whether some blocks may have no tile.
// `output_row(group, row)` is where a tile's row lies in the output, or -1.
// `plane(group)` is the outer coordinate of the output's tensor map, and `boxed(tile, row_end)` says whether
// that map can store the tile's rows up to `row_end`.
#pragma once
#include "sm90/layout.cuh"

DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }
// Where this block's share of a multicast load starts.
DEVICE int x_part() { return cluster_rank() % CLUSTER_N * X_ROWS; }
DEVICE int w_part() { return cluster_rank() % CLUSTER_M * W_ROWS; }

// The tiles of this block, where the grid's first `scouts` blocks take none.
struct Share {
  u32 first, stride;

  DEVICE Share(u32 scouts) : first((blockIdx.x - scouts) / CLUSTER), stride((gridDim.x - scouts) / CLUSTER) {}
};

// The two parts of a tile's group, where a grouped convolution has several SECTIONS: see sections.cuh.
DEVICE int section_of(u32 group) { return group % SECTIONS; }
DEVICE int place_of(u32 group) { return group / SECTIONS; }

struct Span { int first, steps; };  // of K

struct Tile {
  int row, column;
  int group;       // its matrix of a batch, its expert, or its phase
  int row_end;     // rows from here on are not its own
  int column_end;  // with MAY_IDLE, its product is zero from here on
  int first_step, steps;
  bool sole;  // no other tile reads its w

  // With no K to sum over, a tile still takes one step, on whatever the stage holds: a path around the main
  // loop would make the compiler copy sums that are in flight, and serialise wgmma.
  DEVICE bool idle() const { return MAY_IDLE && column_end == 0; }

  // This block's share of a cluster's tile. The shares of a split differ by at most one step.
  DEVICE static Tile of(int row, int column, int group, int row_end, int column_end, Span span, bool sole) {
    const int rank = cluster_rank(), skipped = SPLIT > 1 ? span.steps * rank / SPLIT : 0;
    const int steps = SPLIT > 1 ? span.steps * (rank + 1) / SPLIT - skipped : span.steps;
    const bool idle = MAY_IDLE && (steps == 0 || column >= column_end);
    return {row + rank % CLUSTER_M * TILE_M, column + rank % CLUSTER_N * TILE_N, group, row_end,
            idle ? 0 : column_end, span.first + skipped, idle ? 1 : steps, sole};
  }
};

constexpr int NO_END = 0x7FFFFFFF;
