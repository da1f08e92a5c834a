// From a warp's sums to the output, through the line's epilogue.
//
// The epilogue's operands are loaded LOOKAHEAD units ahead, the first of them before the main loop.
#pragma once
#include "common/result.cuh"
#include "sm90/split.cuh"
#include "sm90/staging.cuh"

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

  // wgmma's layout of its results.
  DEVICE Tile position(int unit, int run) const {
    const int slab_row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    const Tile at = unit_corner(origin, unit);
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
      Unit rounded;
#pragma unroll
      for (int run = 0; run < 4; run++) {
        Real values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          const int output = (unit * 4 + run) * RUN + i;
          values[i] = Epilogue::apply(operands[unit][run], i, sums.at(0, output), sums.at(PRODUCTS - 1, output));
        }
        rounded.runs[run] = narrow_run<Output>(values);
        if constexpr (!STAGED) result.store(position(unit, run).row, position(unit, run).column, rounded.runs[run]);
      }
      if constexpr (STAGED) staging.put(origin, unit, rounded);
    }
  }
};
