// The schedule of a grouped product, whose rows are divided among COUNT experts by a tensor on the device.
//
// Each block tabulates where the groups' rows and tiles end. An empty group has no tile. The rows after
// the last end make one more group, whose product is zero.
#pragma once
#include "common/overlap.cuh"
#include "common/vector.cuh"
#include "sm90/tile.cuh"

struct GroupSize { int steps, columns; };

// SIZES is 1 where all groups have one size.
template <int COUNT, int SIZES> struct Groups {
  static_assert(PERSISTENT && MAY_IDLE && CLUSTER_M == 1 && SHARED_BYTES >= BARRIER_OFFSET + BARRIER_BYTES + 8 * (COUNT + 2));
  static constexpr bool TABULATED = true;
  const i32* ends;
  int rows, column_tiles;
  GroupSize sizes[SIZES];
  u32 table = 0, end = 0;

  // Entry g has the rows and the row tiles before group g.
  DEVICE int2 entry(int group) const {
    int2 before;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(before.x), "=r"(before.y) : "r"(table + 8 * group));
    return before;
  }

  DEVICE void tabulate(Shared shared) {
    constexpr int ROUNDS = ceil_div(COUNT + 2, 32);
    table = shared.table();
    await_previous_kernel();
    if (threadIdx.x < 32) {
      int given[ROUNDS], rows_before = 0, tiles_before = 0;
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        const int group = round * 32 + threadIdx.x - 1;
        given[round] = group < 0 ? 0 : group < COUNT ? ends[group] : rows;
      }
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        const int stop = warp_scan(max(rows_before, min(given[round], rows)), threadIdx.x, [](int a, int b) { return max(a, b); });
        const int previous = __shfl_up_sync(~0u, stop, 1), start = threadIdx.x ? previous : rows_before;
        const int tiles = tiles_before + warp_scan(ceil_div(stop - start, TILE_M), threadIdx.x, [](int a, int b) { return a + b; });
        if (const int group = round * 32 + threadIdx.x; group < COUNT + 2)
          asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(table + 8 * group), "r"(stop), "r"(tiles) : "memory");
        rows_before = __shfl_sync(~0u, stop, 31);
        tiles_before = __shfl_sync(~0u, tiles, 31);
      }
    }
    __syncthreads();
    end = __shfl_sync(~0u, entry(COUNT + 1).y, 0) * column_tiles;
  }

  // Within a group, rows run fastest, so that the blocks that read one tile of w run together.
  DEVICE Tile tile(u32 index) const {
    int group = 0;
#pragma unroll
    for (int leap = 1024; leap; leap /= 2)
      if (leap <= COUNT && u32(entry(min(group + leap, COUNT + 1)).y * column_tiles) <= index) group += leap;
    const int2 start = entry(group), stop = entry(group + 1);
    const u32 height = stop.y - start.y, within = index - start.y * column_tiles;
    const GroupSize size = pick(sizes, group);
    return Tile::of(start.x + within % height * TILE_M, within / height * CLUSTER_N * TILE_N, group, stop.x,
                    size.columns, {0, group < COUNT ? size.steps : 0}, height == 1);
  }

  DEVICE int output_row(int, int row) const { return row; }
  DEVICE int plane(int) const { return 0; }
  DEVICE bool boxed(const Tile& tile, int row_end) const { return row_end <= tile.row_end; }
};
