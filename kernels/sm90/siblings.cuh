// Several products of one x in one launch, such as Q, K and V. Each has its own w, output and epilogue.
//
// Their columns lie side by side in one grid, each rounded up to whole clusters. A tile's `group` says whose
// it is, and its `column` counts from that one's first.
#pragma once
#include "sm90/grid.cuh"
#include "sm90/staging.cuh"

template <int COUNT> struct SiblingGrid : Grid<Single> {
  int starts[COUNT];

  DEVICE static int start(const int (&columns)[COUNT], int sibling) {
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < sibling; i++) tiles += ceil_div(columns[i], TILE_N * CLUSTER_N);
    return tiles * TILE_N * CLUSTER_N;
  }

  DEVICE SiblingGrid(Single series, int rows, const int (&columns)[COUNT], int band, int run_log2, bool backwards)
      : Grid(series, rows, start(columns, COUNT), band, run_log2, backwards, false) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) starts[i] = start(columns, i);
  }

  DEVICE Tile tile(u32 index) const {
    Tile tile = Grid::tile(index);
#pragma unroll
    for (int i = 1; i < COUNT; i++) tile.group += tile.column >= starts[i];
    tile.column -= pick(starts, tile.group);
    return tile;
  }

  DEVICE int output_row(int, int row) const { return row; }
  DEVICE int plane(int) const { return 0; }
};

// Any kind of w, once for each. None of them has groups of its own.
template <class W, int COUNT> struct SiblingWeights {
  W each[COUNT];

  DEVICE void prefetch_descriptors() const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) each[i].prefetch_descriptors();
  }
  DEVICE int bytes(const Tile& tile) const { return pick(each, tile.group).bytes(tile); }
  DEVICE void prefetch(const Tile& tile, int step) const { pick(each, tile.group).prefetch(tile, step); }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
    pick(each, tile.group).load(tile, step, destination, landed);
  }
};

template <class W, class... Rest>
DEVICE SiblingWeights<W, 1 + sizeof...(Rest)> sibling_weights(const W& first, const Rest&... rest) {
  return {{first, rest...}};
}

template <int COUNT> struct SiblingDestinations {
  Destination each[COUNT];

  DEVICE Destination of(int group) const { return pick(each, group); }
  template <class Parts> DEVICE Parts epilogue_of(Parts epilogue, int group) const {
    epilogue.part = group;
    return epilogue;
  }
  DEVICE void prefetch_descriptors() const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) each[i].prefetch_descriptors();
  }
};
