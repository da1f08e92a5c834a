// A warpgroup's sums for one tile, and what all main loops share.
//
// A main loop is called as `multiply(sums, shared, cursor, tile, member, during, issued)`, where `member` is
// the warpgroup's place in its team. While the tensor cores are busy, it calls `during(step)` in each step,
// and `issued()` after the last.
#pragma once
#include "sm90/tile.cuh"

// A thread's outputs come in units of four runs. Unswapped, a unit is 16 rows by 16 columns of the warp's
// part of the tile and a run is two columns; SWAPPED, it is 8 rows by 16 columns and a run is one element.
constexpr int RUN = SWAPPED ? 1 : 2, UNITS = THREAD_OUTPUTS / (4 * RUN), SLAB_UNITS = UNITS / STACK;

struct Place { int row, column; };

DEVICE Place place(int tall, int wide) { return SWAPPED ? Place{wide, tall} : Place{tall, wide}; }
DEVICE Place operator+(const Tile& origin, Place at) { return {origin.row + at.row, origin.column + at.column}; }

// wgmma's layout of its results: a run's half of the unit along each side, and where it lies.
DEVICE constexpr int tall_half(int run) { return SWAPPED ? run / 2 : run % 2; }
DEVICE constexpr int wide_half(int run) { return SWAPPED ? run % 2 : run / 2; }
DEVICE int tall_offset(int slab, int half) { return slab * 64 + half * 8 + threadIdx.x % 32 / 4; }
DEVICE int wide_offset(int unit, int half) { return unit % SLAB_UNITS * 8 * RUN + half * (SWAPPED ? 1 : 8) + threadIdx.x % 4 * 2; }
DEVICE Place run_place(int unit, int run) {
  return place(tall_offset(unit / SLAB_UNITS, tall_half(run)), wide_offset(unit, wide_half(run)));
}
DEVICE Place unit_place(int unit) { return place(unit / SLAB_UNITS * 64, unit % SLAB_UNITS * 8 * RUN); }

// The tile, moved to the corner of this warp's part.
DEVICE Tile warp_part(Tile tile, int member, int warp) {
  (SWAPPED ? tile.column : tile.row) += member * STACK * 64 + warp % 4 * 16;
  return tile;
}

// Describes rows of 128 bytes under the 128-byte swizzle, where each group of 8 rows takes 1024 bytes.
// TRANSPOSED rows run across K, in squares of 64. Addresses and strides are in units of 16 bytes.
template <bool TRANSPOSED = false> DEVICE u64 operand_descriptor(u32 address) {
  constexpr u64 LEADING_STRIDE = TRANSPOSED ? 64 * ROW_BYTES / 16 : 1, GROUP_STRIDE = 1024 / 16, SWIZZLE_128 = 1;
  return SWIZZLE_128 << 62 | GROUP_STRIDE << 32 | LEADING_STRIDE << 16 | address % (1 << 18) / 16;
}

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that the wait is what defines the sums, and could read them before it.
template <class T, int COUNT> DEVICE void settle(T (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    if constexpr (SAME<T, f32>) asm volatile("" : "+f"(sums[i])::"memory");
    else asm volatile("" : "+r"(sums[i])::"memory");
}

// One arrival from each warpgroup, at each block that loads into this stage. It has no branch, across which
// the compiler would move the making of register operands, and then serialise wgmma.
DEVICE void release(Barrier drained, bool wanted = true) {
  const u32 thread = threadIdx.x % 128;
  if constexpr (MULTICAST == 1) {
    if (wanted && thread == 0) drained.arrive();
  } else {
    drained.arrive_in(thread / 32 % MULTICAST, wanted && thread % 32 == 0 && thread / 32 < MULTICAST);
  }
}

struct Sums {
  Sum slabs[SLABS][WIDTH / 2];

  // Product `product`'s sum for this thread's output number `output`.
  DEVICE Sum& at(int product, int output) {
    const int slab = output / (WIDE / 2), along = output % (WIDE / 2);
    return SWAPPED ? slabs[product * STACK + slab][along] : slabs[slab][product * (WIDE / 2) + along];
  }

  // Waits for the last wgmma, and releases its stage.
  DEVICE void finish(Barrier drained) {
    await_wgmma<0>();
    release(drained);
#pragma unroll
    for (int i = 0; i < SLABS; i++) settle(slabs[i]);
  }

  // Zeros those past the tile's `column_end`.
  DEVICE void trim(const Tile& origin) {
    if (origin.column_end - origin.column >= TILE_N) return;
#pragma unroll
    for (int output = 0; output < THREAD_OUTPUTS; output++)
      if ((origin + run_place(output / RUN / 4, output / RUN % 4)).column + output % RUN >= origin.column_end)
        at(0, output) = at(PRODUCTS - 1, output) = 0;
  }
};
