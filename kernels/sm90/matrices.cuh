// Operands that are matrices in memory.
//
// An operand has `bytes(tile)`, which one step brings to this block, `load(tile, step, destination, landed)`,
// `prefetch(tile, step)` into L2, and `prefetch_descriptors()`.
#pragma once
#include "sm90/groups.cuh"
#include "sm90/tma.cuh"

// Rows along K, as they stand or tiled as portable/pack.cuh lays them out.
struct Matrix {
  const TensorMap* map;
  bool tiled;
  int group_stride;  // in rows if tiled, and otherwise in planes; 0 if all groups share it

  DEVICE Corner corner(int group, int row, int step) const {
    return tiled ? Corner{0, group * group_stride + row, step} : Corner{step * ROW_DEPTH, row, group * group_stride};
  }
};

// An x that knows where its rows end. TMA fills rows past the end with zeros far more slowly than it loads
// real ones, so the last box has a map of its own, with only its real rows. The stale rows after them reach
// no stored output.
struct Tailed {
  const TensorMap &whole, &tail;

  DEVICE void prefetch_descriptors() const { whole.prefetch_descriptor(), tail.prefetch_descriptor(); }
  DEVICE int bytes(const Tile& tile) const { return max(0, min(tile.row_end - tile.row, TILE_M)) * ROW_BYTES; }

  // Calls `load(map, row, offset)` if this block's part has any row.
  template <class Load> DEVICE void part(const Tile& tile, Load load) const {
    const int row = tile.row + x_part(), left = tile.row_end - row;
    if (left > 0) load(left < X_ROWS ? tail : whole, row, x_part() * ROW_BYTES);
  }
};

struct Rows : Tailed {
  int group_stride;

  DEVICE void prefetch(const Tile& tile, int step) const {
    whole.prefetch({step * ROW_DEPTH, tile.row + x_part(), tile.group * group_stride});
  }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
    part(tile, [&](const TensorMap& map, int row, int offset) {
      map.load<CLUSTER_N>({step * ROW_DEPTH, row, tile.group * group_stride}, destination + offset, landed);
    });
  }
};

// Whole boxes of a grouped x or, with IS_W, of each product's w. With CHOICES above 1, each group has its own matrix.
template <bool IS_W, int CHOICES = 1> struct Boxes {
  static constexpr int COUNT = IS_W ? PRODUCTS : 1, BYTES = IS_W ? W_BYTES : X_BYTES;
  Matrix matrices[COUNT][CHOICES];
  bool evict = true;  // a sole tile's rows are the first to leave L2

  DEVICE static int part() { return IS_W ? w_part() : x_part(); }
  DEVICE static int row(const Tile& tile) { return (IS_W ? tile.column : tile.row) + part(); }

  DEVICE void prefetch_descriptors() const {
#pragma unroll
    for (int i = 0; i < COUNT * CHOICES; i++) matrices[i / CHOICES][i % CHOICES].map->prefetch_descriptor();
  }
  DEVICE int bytes(const Tile&) const { return COUNT * BYTES; }
  DEVICE void prefetch(const Tile& tile, int step) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const Matrix matrix = pick(matrices[i], tile.group);
      matrix.map->prefetch(matrix.corner(tile.group, row(tile), step));
    }
  }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const Matrix matrix = pick(matrices[i], tile.group);
      matrix.map->load<IS_W ? CLUSTER_M : CLUSTER_N>(matrix.corner(tile.group, row(tile), step),
                                                     destination + i * BYTES + part() * ROW_BYTES, landed, evict && tile.sole);
    }
  }
};

// An operand whose rows run across K. It lands as squares, whose side is a stage's depth.
template <bool IS_W> struct Squares {
  using Side = Boxes<IS_W>;
  static constexpr int SIDE = IS_W ? W_ROWS : X_ROWS;
  const TensorMap* map;
  int group_stride;

  DEVICE Squares(const TensorMap& map, int group_stride) : map(&map), group_stride(group_stride) {}

  DEVICE Corner corner(const Tile& tile, int step, int at) const {
    return {Side::row(tile) + at, step * ROW_DEPTH, tile.group * group_stride};
  }

  DEVICE void prefetch_descriptors() const { map->prefetch_descriptor(); }
  DEVICE int bytes(const Tile&) const { return Side::BYTES; }
  DEVICE void prefetch(const Tile& tile, int step) const {
#pragma unroll
    for (int at = 0; at < SIDE; at += ROW_DEPTH) map->prefetch(corner(tile, step, at));
  }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
    static_assert(SIDE % ROW_DEPTH == 0 && Side::COUNT == 1);
#pragma unroll
    for (int at = 0; at < SIDE; at += ROW_DEPTH)
      map->load<IS_W ? CLUSTER_M : CLUSTER_N>(corner(tile, step, at), destination + (Side::part() + at) * ROW_BYTES, landed);
  }
};
