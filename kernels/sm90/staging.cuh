// Storing 16-bit outputs through TMA. Each warp has its own ring of buffers, so none waits for another.
//
// All blocks end their tiles at about the same time, and L2 takes microseconds to absorb that burst. So
// the last DEFERRED units, which would have to wait for a free buffer, stay in registers until the next
// tile's main loop is under way.
#pragma once
#include "common/vector.cuh"
#include "sm90/schedule.cuh"
#include "sm90/tma.cuh"

// A thread's outputs come in units of four runs. Unswapped, a unit is 16 rows by 16 columns of the warp's
// part of the tile and a run is two columns; SWAPPED, it is 8 rows by 16 columns and a run is one element.
constexpr int RUN = SWAPPED ? 1 : 2, UNITS = THREAD_OUTPUTS / (4 * RUN), PIECE_UNITS = UNITS / PIECES;
static_assert(DEFERRED % PIECE_UNITS == 0 && (!DEFERRED || (STAGED && PERSISTENT)));

struct Unit { Vector<Output, RUN> runs[4]; };

// `origin` is that of the warp's part of the tile.
DEVICE Tile unit_corner(Tile origin, int unit) {
  if constexpr (SWAPPED) return {origin.row + 8 * unit, origin.column};
  else return {origin.row + unit / (TILE_N / 16) * 64, origin.column + unit % (TILE_N / 16) * 16};
}

struct Staging {
  static constexpr int PIECE_ROW_BYTES = 2 * PIECE, PIECE_BYTES = 16 * PIECE_ROW_BYTES;
  const TensorMap& map;
  u32 base, offset = 0;
  bool holding = false;
  // Without initial values, ptxas 13.0 takes the present tile's origin for the held one.
  Tile held_origin = {};
  Unit held[DEFERRED ? DEFERRED : 1] = {};

  DEVICE Staging(const TensorMap& map, u32 base) : map(map), base(base) {}

  DEVICE void put(Tile origin, int unit, const Unit& values) {
    if (unit < UNITS - DEFERRED) return stage(origin, unit, values);
    held[unit - (UNITS - DEFERRED)] = values;
    held_origin = origin;
    holding = true;
  }

  DEVICE void flush() {
    if (!holding) return;
#pragma unroll
    for (int i = 0; i < DEFERRED; i++) stage(held_origin, UNITS - DEFERRED + i, held[i]);
    holding = false;
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() {
    flush();
    if (elect()) await_store_sources<0>();
  }

  DEVICE void stage(Tile origin, int unit, const Unit& values) {
    const int within = unit % PIECE_UNITS, lane = threadIdx.x % 32;
    if (within == 0) {
      if (elect()) await_store_sources<WARP_STAGING_BYTES / PIECE_BYTES - 1>();
      __syncwarp();
    }
    const u32 plain = lane % 16 * PIECE_ROW_BYTES + within * 32 + lane / 16 * 16;
    const u32 swizzled = plain ^ plain / 128 % (PIECE_ROW_BYTES / 16) * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(base + offset + swizzled), "r"(values.runs[0].words[0]), "r"(values.runs[1].words[0]),
                 "r"(values.runs[2].words[0]), "r"(values.runs[3].words[0]) : "memory");
    if (within == PIECE_UNITS - 1) {
      fence_for_tma();
      __syncwarp();
      const Tile corner = unit_corner(origin, unit - within);
      if (elect()) map.store({corner.column, corner.row, 0}, base + offset);
      offset = (offset + PIECE_BYTES) % WARP_STAGING_BYTES;
    }
  }
};
