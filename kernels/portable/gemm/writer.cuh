// From the warps' sums to the output, through shared memory and the line's epilogue.
//
// Regrouped so, a thread has runs of RUN neighbouring columns, and reads and writes them whole. It loads the
// epilogue's operands for BATCH runs before it uses any.
#pragma once
#include "common/result.cuh"
#include "portable/gemm/tiles.cuh"

using Sums = Sum[PRODUCTS][DOWN][ACROSS][4];

constexpr u32 RUN = 8, RUNS_ACROSS = TILE_N / RUN;
constexpr u32 STAGING_PITCH = PRODUCTS * TILE_N + 8;  // which spreads a fragment's rows over the banks
constexpr u32 TEAM_SUMS = TILE_M * STAGING_PITCH;
static_assert(SPLIT * TEAM_SUMS * sizeof(Sum) <= SHARED_BYTES);

DEVICE void stage_sums(Sum* staging, const Sums& sums) {
  struct alignas(2 * sizeof(Sum)) Pair { Sum left, right; };
  Sum* corner = staging + team() * TEAM_SUMS + (warp_row() + lane() / 4) * STAGING_PITCH + warp_column() + lane() % 4 * 2;
#pragma unroll
  for (int product = 0; product < PRODUCTS; product++)
#pragma unroll
    for (int i = 0; i < 2 * DOWN; i++)
#pragma unroll
      for (int j = 0; j < ACROSS; j++) {
        const Sum* pair = sums[product][i / 2][j] + i % 2 * 2;
        *reinterpret_cast<Pair*>(corner + 8 * i * STAGING_PITCH + product * TILE_N + 8 * j) = {pair[0], pair[1]};
      }
}

DEVICE Vector<Sum, RUN> whole_run(const Sum* first) {
  Vector<Sum, RUN> sums, more;
  sums.read(first);
#pragma unroll
  for (int other = 1; other < SPLIT; other++) {
    more.read(first + other * TEAM_SUMS);
#pragma unroll
    for (int i = 0; i < RUN; i++) sums.put(i, sums[i] + more[i]);
  }
  return sums;
}

DEVICE void write_tile(const Sum* staging, const Tile& tile, const Result& result, const Epilogue& epilogue) {
  const u32 runs = min(tile.rows, TILE_M) * RUNS_ACROSS;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < runs; first += BATCH * THREADS) {
    const auto cell = [&](int member) {
      const u32 run = min(first + member * THREADS, runs - 1);
      return Cell{run / RUNS_ACROSS, run % RUNS_ACROSS * RUN};
    };
    Epilogue::Operands<RUN> operands[BATCH];
#pragma unroll
    for (int member = 0; member < BATCH; member++) {
      const Cell at = cell(member);
      operands[member] = epilogue.load<RUN, true>(tile.output_row + at.down, tile.column + at.across, result.columns);
    }
#pragma unroll
    for (int member = 0; member < BATCH; member++) {
      const Cell at = cell(member);
      Vector<Sum, RUN> sums[PRODUCTS];
#pragma unroll
      for (int product = 0; product < PRODUCTS; product++)
        sums[product] = whole_run(staging + at.down * STAGING_PITCH + product * TILE_N + at.across);
      Real values[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i++) values[i] = epilogue.apply(operands[member], i, sums[0][i], sums[PRODUCTS - 1][i]);
      if (first + member * THREADS < runs && tile.column + at.across < tile.column_end)
        result.store(tile.output_row + at.down, tile.column + at.across, narrow_run<Output>(values));
    }
  }
}
