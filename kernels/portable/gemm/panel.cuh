// One step of an operand in shared memory: 128 bytes of K for each of a tile's rows or columns.
#pragma once
#include "common/types.cuh"

constexpr int STEP_BYTES = 128, DEPTH = STEP_BYTES / sizeof(XElement);

// A panel keeps its operand's order in memory: a line is one row's K or, if TRANSPOSED, one k's rows.
// A line's 16-byte chunks are permuted, so that the same chunk of eight neighbouring lines covers all banks.
template <int ROWS, bool TRANSPOSED_> struct Panel {
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr u32 BYTES = ROWS * STEP_BYTES, LINES = TRANSPOSED ? DEPTH : ROWS, LINE_BYTES = BYTES / LINES;
  static constexpr u32 CHUNKS = LINE_BYTES < 128 ? LINE_BYTES / 16 : 8;  // that change places
  static_assert(LINE_BYTES >= 16 && (LINE_BYTES & (LINE_BYTES - 1)) == 0);
  u8* data;

  DEVICE u8* at(u32 line, u32 byte) const { return data + line * LINE_BYTES + (byte ^ line % 8 / (8 / CHUNKS) * 16); }

  DEVICE const XElement* element(u32 row, u32 k) const {
    const u8* address = TRANSPOSED ? at(k, row * sizeof(XElement)) : at(row, k * sizeof(XElement));
    return reinterpret_cast<const XElement*>(address);
  }
};

using XPanel = Panel<TILE_M, X_TRANSPOSED>;
using WPanel = Panel<TILE_N, W_TRANSPOSED>;

struct Stage {
  static constexpr u32 BYTES = XPanel::BYTES + PRODUCTS * WPanel::BYTES;
  u8* data;

  DEVICE XPanel x() const { return {data}; }
  DEVICE WPanel w(int product) const { return {data + XPanel::BYTES + product * WPanel::BYTES}; }
};
static_assert(STAGES * Stage::BYTES <= SHARED_BYTES);

// A warp's part of the tile is DOWN by ACROSS fragments of 16 by 8 sums. Of each, a lane holds the columns
// 2 * (lane % 4) and the next, in the rows lane / 4 and 8 below.
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, DOWN = WARP_M / 16, ACROSS = WARP_N / 8;
static_assert(DOWN * 16 * WARPS_M == TILE_M && ACROSS * 8 * WARPS_N == TILE_N && 32 * WARPS_M * WARPS_N == THREADS);

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp_row() { return threadIdx.x / 32 % WARPS_M * WARP_M; }
DEVICE u32 warp_column() { return threadIdx.x / 32 / WARPS_M % WARPS_N * WARP_N; }
