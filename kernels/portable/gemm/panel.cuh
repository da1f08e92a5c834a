// One step of an operand in shared memory: 128 bytes of K for each of a tile's rows or columns.
#pragma once
#include "common/types.cuh"

constexpr int STEP_BYTES = 128, DEPTH = STEP_BYTES / sizeof(XElement);

extern __shared__ __align__(128) u8 memory[];

// A block is SPLIT teams of warps, each with a ring of stages of its own.
constexpr u32 TEAM_THREADS = THREADS / SPLIT, STAGE_BYTES = (TILE_M + PRODUCTS * TILE_N) * STEP_BYTES;
static_assert(SPLIT * STAGES * STAGE_BYTES <= SHARED_BYTES);

DEVICE u32 team() { return SPLIT > 1 ? threadIdx.x / TEAM_THREADS : 0; }
DEVICE u32 teammate() { return SPLIT > 1 ? threadIdx.x % TEAM_THREADS : threadIdx.x; }

DEVICE void synchronise_team() {
  if constexpr (SPLIT == 1) __syncthreads();
  else if constexpr (TEAM_THREADS == 32) __syncwarp();
  else {
    // With its number in a register, a block would reserve all 16 barriers.
#pragma unroll
    for (int i = 0; i < SPLIT; i++)
      if (team() == i) asm volatile("bar.sync %0, %1;" ::"r"(1 + i), "n"(TEAM_THREADS) : "memory");
  }
}

// A panel keeps its operand's order in memory: a line is one row's K or, if TRANSPOSED, one k's rows.
// A line's 16-byte chunks are permuted, so that the same chunk of eight neighbouring lines covers all banks.
template <int ROWS, bool TRANSPOSED_> struct Panel {
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr u32 BYTES = ROWS * STEP_BYTES, LINES = TRANSPOSED ? DEPTH : ROWS, LINE_BYTES = BYTES / LINES;
  static constexpr u32 CHUNKS = LINE_BYTES < 128 ? LINE_BYTES / 16 : 8;  // that change places
  static_assert(LINE_BYTES >= 16 && (LINE_BYTES & (LINE_BYTES - 1)) == 0);
  u32 start;

  // A place is in two parts: one that depends on the thread, and one known at compile time. As much of the
  // second as the permutation leaves alone is added last, so that it costs no register and no instruction.
  DEVICE u8* at(u32 line, u32 byte, u32 more_lines, u32 more_bytes) const {
    line += more_lines % 8;
    byte += more_bytes % 128;
    const u32 ring = __cvta_generic_to_shared(memory) + team() * (STAGES * STAGE_BYTES);
    u32 own = ring + line * LINE_BYTES + (byte ^ line % 8 / (8 / CHUNKS) * 16);
    asm("" : "+r"(own));  // or the compiler merges the parts again
    const u32 fixed = more_lines / 8 * 8 * LINE_BYTES + more_bytes / 128 * 128;
    return static_cast<u8*>(__cvta_shared_to_generic(own + start)) + fixed;
  }

  DEVICE const XElement* element(u32 row, u32 k, u32 more_rows, u32 more_k) const {
    constexpr u32 SIZE = sizeof(XElement);
    const u8* address =
        TRANSPOSED ? at(k, row * SIZE, more_k, more_rows * SIZE) : at(row, k * SIZE, more_rows, more_k * SIZE);
    return reinterpret_cast<const XElement*>(address);
  }
};

using XPanel = Panel<TILE_M, X_TRANSPOSED>;
using WPanel = Panel<TILE_N, W_TRANSPOSED>;

struct Stage {
  u32 start;

  DEVICE XPanel x() const { return {start}; }
  DEVICE WPanel w(int product) const { return {start + XPanel::BYTES + product * WPanel::BYTES}; }
};

// A warp's part of the tile is DOWN by ACROSS fragments of 16 by 8 sums. Of each, a lane holds the columns
// 2 * (lane % 4) and the next, in the rows lane / 4 and 8 below.
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, DOWN = WARP_M / 16, ACROSS = WARP_N / 8;
static_assert(DOWN * 16 * WARPS_M == TILE_M && ACROSS * 8 * WARPS_N == TILE_N && 32 * WARPS_M * WARPS_N == TEAM_THREADS);

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp_row() { return threadIdx.x / 32 % WARPS_M * WARP_M; }
DEVICE u32 warp_column() { return threadIdx.x / 32 / WARPS_M % WARPS_N * WARP_N; }
