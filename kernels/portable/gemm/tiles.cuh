// Which tile of which matrix a block computes.
#pragma once
#include "common/overlap.cuh"
#include "common/vector.cuh"
#include "portable/gemm/panel.cuh"

struct Tile {
  int matrix;      // of a batch, or the group
  int row, rows;   // its first row in x's matrix, and how many are left from there; none if the block is spare
  int column;
  int output_row;
  bool is_zero;    // it lies past the last group
  u32 column_end = ~0u;  // columns from here on are not its own
};

struct Cell { u32 down, across; };

// Blocks go down bands of BAND tiles, so that those which run together share rows and columns in L2.
DEVICE Cell banded(u32 index, u32 down, u32 across) {
  const u32 first = quotient(index / BAND, across) * BAND, height = min(down - first, u32(BAND));
  index -= first * across;
  const u32 column = quotient(index, height);
  return {first + index - column * height, column};
}

// Products of `rows` rows each, one after the other in the output.
struct Batch {
  int rows;
  u32 skipped = 0;  // blocks that work on something else

  DEVICE Tile tile(int columns) const {
    const u32 down = ceil_div(rows, TILE_M), across = ceil_div(columns, TILE_N), block = blockIdx.x - skipped;
    const int matrix = quotient(block, down * across);
    const Cell cell = banded(block - matrix * down * across, down, across);
    const int row = cell.down * TILE_M;
    return {matrix, row, rows - row, int(cell.across * TILE_N), matrix * rows + row, false};
  }
};

// The same at a bucket's rows, of which the call has only `live`. The first row of tiles always runs, so that
// some block waits for the previous kernel.
struct TrimmedBatch : Batch {
  int live;

  DEVICE Tile tile(int columns) const {
    Tile tile = Batch::tile(columns);
    if (tile.row >= max(live, 1)) tile.rows = 0;
    return tile;
  }
};

// A convolution's COUNT groups of COLUMNS filters, each of which starts a tile. A tile's matrix is its group.
template <class Whole, u32 COUNT, u32 COLUMNS> struct SideBySide {
  static constexpr u32 SPAN = ceil_div(COLUMNS, TILE_N) * TILE_N;
  Whole whole;

  DEVICE Tile tile(int) const {
    Tile tile = whole.tile(COUNT * SPAN);
    tile.matrix = tile.column / SPAN;
    tile.column = tile.matrix * COLUMNS + tile.column % SPAN;
    tile.column_end = (tile.matrix + 1) * COLUMNS;
    return tile;
  }
};

// Runs of x's rows with a matrix each. A run ends at the running maximum of `ends`, held within 0..rows.
// The grid has enough rows of tiles for any runs, and each warp finds its block's by scanning 32 at a time.
struct Groups {
  int rows;
  const i32* ends;
  int count;

  DEVICE Tile tile(int columns) const {
    const u32 across = ceil_div(columns, TILE_N);
    const Cell cell = banded(blockIdx.x, quotient(gridDim.x, across), across);
    await_previous_kernel();
    int wanted = cell.down, floor = 0;
    for (int base = 0; base <= count; base += 32) {
      const int group = base + lane(), given = group < count ? min(ends[group], rows) : rows;
      const int end = warp_scan(max(given, floor), lane(), [](int a, int b) { return max(a, b); });
      const int previous = __shfl_up_sync(~0u, end, 1), start = lane() ? previous : floor;
      const int own = ceil_div(end - start, TILE_M), passed = warp_scan(own, lane(), [](int a, int b) { return a + b; });
      if (const u32 reached = __ballot_sync(~0u, wanted < passed)) {
        const int owner = __ffs(reached) - 1;
        const int row = __shfl_sync(~0u, start, owner) + (wanted - __shfl_sync(~0u, passed - own, owner)) * TILE_M;
        const int left = __shfl_sync(~0u, end, owner) - row;
        return {base + owner, row, left, int(cell.across * TILE_N), row, base + owner == count};
      }
      wanted -= __shfl_sync(~0u, passed, 31);
      floor = __shfl_sync(~0u, end, 31);
    }
    return {};
  }
};
