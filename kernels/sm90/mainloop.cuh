// A warpgroup's sums for one tile. Needs `wgmma(sums, a, b, accumulate)` for Element and WIDTH.
#pragma once
#include "sm90/layout.cuh"

// Describes rows of 128 bytes under the 128-byte swizzle, where each group of 8 rows takes 1024 bytes.
// Addresses and strides are in units of 16 bytes.
DEVICE u64 operand_descriptor(u32 address) {
  constexpr u64 LEADING_STRIDE = 1, GROUP_STRIDE = 1024 / 16, SWIZZLE_128 = 1;
  return SWIZZLE_128 << 62 | GROUP_STRIDE << 32 | LEADING_STRIDE << 16 | address % (1 << 18) / 16;
}

template <int PENDING> DEVICE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

struct Sums {
  f32 slabs[SLABS][WIDTH / 2];

  // Product `product`'s sum for this thread's output number `output`.
  DEVICE f32& at(int product, int output) {
    if constexpr (SWAPPED) return slabs[product][output];
    else return slabs[output / (TILE_N / 2)][product * (TILE_N / 2) + output % (TILE_N / 2)];
  }

  // Runs `steps` stages. `member` is this warpgroup's place in its team. While the tensor cores are busy,
  // it calls `during(step)` in each step, and `issued()` after the last.
  template <class During, class Issued>
  DEVICE void accumulate(Shared shared, Cursor& cursor, int steps, int member, During during, Issued issued) {
    constexpr int SLAB_STRIDE = SWAPPED ? W_BYTES : 64 * ROW_BYTES;
    const u32 slab = SWAPPED ? shared.w(0) + member * 64 * ROW_BYTES : shared.x(0) + member * SLABS * SLAB_STRIDE;
    const u64 slab_descriptor = operand_descriptor(slab);
    const u64 wide_descriptor = operand_descriptor(SWAPPED ? shared.x(0) : shared.w(0));
    u32 in_use = 0;
    int step = 0;
    // A path around the loop would make the compiler copy sums that are still in flight, and serialise wgmma.
#pragma unroll 1
    do {
      const u32 offset = cursor.stage * (STAGE_BYTES / 16);
      shared.filled(cursor.stage).wait(cursor.parity);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int byte = 0; byte < ROW_BYTES; byte += 32)
#pragma unroll
        for (int i = 0; i < SLABS; i++)
          wgmma(slabs[i], slab_descriptor + offset + (i * SLAB_STRIDE + byte) / 16, wide_descriptor + offset + byte / 16,
                byte > 0 || step > 0);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      await_wgmma<1>();
      if (step > 0) release(shared.drained(in_use));
      during(step);
      in_use = cursor.stage;
      cursor.advance();
    } while (++step < steps);
    issued();
    await_wgmma<0>();
    release(shared.drained(in_use));
    // The compiler does not know that the wait is what defines the sums, and could read them before it.
#pragma unroll
    for (int i = 0; i < SLABS * WIDTH / 2; i++) asm volatile("" : "+f"(slabs[i / (WIDTH / 2)][i % (WIDTH / 2)])::"memory");
  }

  // One arrival from each warpgroup, at each block that loads into this stage.
  DEVICE static void release(Barrier drained) {
    const u32 thread = threadIdx.x % 128;
    if constexpr (MULTICAST == 1) {
      if (thread == 0) drained.arrive();
    } else if (thread % 32 == 0 && thread / 32 < MULTICAST) {
      drained.arrive_in(thread / 32);
    }
  }
};
