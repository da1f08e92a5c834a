// From a warp's sums to the output, through the line's epilogue.
//
// A thread's outputs come in units of four runs. Unswapped, a unit is 16 rows by 16 columns of the warp's
// part of the tile and a run is two columns; SWAPPED, it is 8 rows by 16 columns and a run is one element.
// The epilogue's operands are loaded LOOKAHEAD units ahead, the first of them before the main loop.
#pragma once
#include "common/result.cuh"
#include "sm90/schedule.cuh"
#include "sm90/split.cuh"
#include "sm90/tma.cuh"

constexpr int RUN = SWAPPED ? 1 : 2, UNITS = THREAD_OUTPUTS / (4 * RUN), PIECE_UNITS = UNITS / PIECES;

// With STAGED, each warp sends its pieces through its own ring of buffers to TMA, so no warp waits for another.
struct Staging {
  static constexpr int PIECE_ROW_BYTES = 2 * PIECE, PIECE_BYTES = 16 * PIECE_ROW_BYTES;
  const TensorMap& map;
  u32 base, offset = 0;

  template <class Run> DEVICE void put(int unit, const Run (&runs)[4], Tile corner) {
    const int within = unit % PIECE_UNITS, lane = threadIdx.x % 32;
    if (within == 0) {
      if (elect()) await_store_sources<WARP_STAGING_BYTES / PIECE_BYTES - 1>();
      __syncwarp();
    }
    const u32 plain = lane % 16 * PIECE_ROW_BYTES + within * 32 + lane / 16 * 16;
    const u32 swizzled = plain ^ plain / 128 % (PIECE_ROW_BYTES / 16) * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(base + offset + swizzled), "r"(runs[0].words[0]), "r"(runs[1].words[0]), "r"(runs[2].words[0]),
                 "r"(runs[3].words[0]) : "memory");
    if (within == PIECE_UNITS - 1) {
      fence_for_tma();
      __syncwarp();
      if (elect()) map.store({corner.column - 16 * within, corner.row, 0}, base + offset);
      offset = (offset + PIECE_BYTES) % WARP_STAGING_BYTES;
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const {
    if (elect()) await_store_sources<0>();
  }
};

struct Writer {
  const Result& result;
  const Epilogue& epilogue;
  Split split;
  Tile origin;  // of this warp's part
  Epilogue::Operands<RUN> operands[UNITS][4];

  DEVICE Writer(const Result& result, const Epilogue& epilogue, Split split, Tile tile, int member)
      : result(result), epilogue(epilogue), split(split), origin(tile) {
    if constexpr (SWAPPED) origin.column += member * 64 + split.warp % 4 * 16;
    else origin.row += member * SLABS * 64 + split.warp % 4 * 16;
#pragma unroll
    for (int unit = 0; unit < LOOKAHEAD; unit++) load_operands(unit);
  }

  DEVICE Tile corner(int unit) const {
    if constexpr (SWAPPED) return {origin.row + 8 * unit, origin.column};
    else return {origin.row + unit / (TILE_N / 16) * 64, origin.column + unit % (TILE_N / 16) * 16};
  }

  // wgmma's layout of its results.
  DEVICE Tile position(int unit, int run) const {
    const int slab_row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    const Tile at = corner(unit);
    if constexpr (SWAPPED) return {at.row + pair + run % 2, at.column + slab_row + run / 2 * 8};
    else return {at.row + slab_row + run % 2 * 8, at.column + pair + run / 2 * 8};
  }

  DEVICE void load_operands(int unit) {
    if (unit >= UNITS || !split.owns(unit / PIECE_UNITS)) return;
#pragma unroll
    for (int run = 0; run < 4; run++) {
      const Tile at = position(unit, run);
      operands[unit][run] = epilogue.load<RUN, RAGGED>(min(u32(at.row), u32(result.rows - 1)), at.column, result.columns);
    }
  }

  DEVICE void write(Sums& sums, Staging& staging) {
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      // The fence that ends a staged piece waits for every load in flight, so loads start right after one.
      if (unit % PIECE_UNITS == 0)
#pragma unroll
        for (int i = 0; i < PIECE_UNITS; i++) load_operands(unit + LOOKAHEAD + i);
      if (!split.owns(unit / PIECE_UNITS)) continue;
      Vector<Output, RUN> runs[4];
#pragma unroll
      for (int run = 0; run < 4; run++) {
        Real values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          const int output = (unit * 4 + run) * RUN + i;
          values[i] = Epilogue::apply(operands[unit][run], i, sums.at(0, output), sums.at(PRODUCTS - 1, output));
        }
        runs[run] = narrow_run<Output>(values);
        if constexpr (!STAGED) result.store(position(unit, run).row, position(unit, run).column, runs[run]);
      }
      if constexpr (STAGED) staging.put(unit, runs, corner(unit));
    }
  }
};
