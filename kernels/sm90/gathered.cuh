// The main loop for tf32 with slabs whose rows run across K. wgmma transposes only 16-bit operands, so
// these are gathered into registers, half a stage at a time, while the tensor cores work on the other half.
// Needs `wgmma(sums, slab, wide, accumulate)` with `slab` in registers.
#pragma once
#include "sm90/sums.cuh"

struct GatheringLoop {
  // Element (tall, k) of a stage's squares, under the 128-byte swizzle.
  DEVICE static u32 gather(u32 squares, u32 tall, u32 k) {
    const u32 byte = (tall / ROW_DEPTH * ROW_DEPTH + k) * ROW_BYTES + (tall % ROW_DEPTH * sizeof(f32) ^ k % 8 * 16);
    u32 element;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(element) : "r"(squares + byte) : "memory");
    return element;
  }

  template <class During, class Issued>
  DEVICE void operator()(Sums& sums, Shared shared, Cursor& cursor, const Tile& tile, int member, During during,
                         Issued issued) const {
    static_assert(PRODUCTS == 1 && (SWAPPED ? W_TRANSPOSED && !X_TRANSPOSED : X_TRANSPOSED && !W_TRANSPOSED));
    const u64 first_wide = operand_descriptor(SWAPPED ? shared.x(0) : shared.w(0));
    const u32 corner = member * STACK * 64 + threadIdx.x % 128 / 32 * 16;
    u32 in_use = 0;
    int step = 0;
    shared.filled(cursor.stage).mark_first_fill(cursor.parity);
#pragma unroll 1
    do {
      const u32 squares = SWAPPED ? shared.w(cursor.stage) : shared.x(cursor.stage);
      shared.filled(cursor.stage).wait(cursor.parity);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        u32 slabs[2 * STACK][4];
#pragma unroll
        for (int i = 0; i < 2 * STACK; i++) {
#pragma unroll
          for (int word = 0; word < 4; word++)
            slabs[i][word] = gather(squares, corner + tall_offset(i % STACK, word % 2),
                                    (2 * half + i / STACK) * 8 + word / 2 * 4 + threadIdx.x % 4);
        }
        begin_wgmma();
#pragma unroll
        for (int i = 0; i < 2 * STACK; i++) {
          const int quarter = 2 * half + i / STACK;
          wgmma(sums.slabs[i % STACK], slabs[i], first_wide + cursor.stage * (STAGE_BYTES / 16) + 2 * quarter, quarter > 0 || step > 0);
        }
        commit_wgmma();
        await_wgmma<1>();
        if (half == 0) release(shared.drained(in_use), step > 0);
      }
      during(step);
      in_use = cursor.stage;
      cursor.advance();
    } while (++step < tile.steps);
    issued();
    sums.finish(shared.drained(in_use));
  }
};
