// The main loop for a quantised w, which reaches wgmma through registers. Needs BURST_SLICES,
// `wgmma(sums, slab, wide, accumulate)` with `slab` in registers, and decode_codes.cuh or decode_lossless.cuh.
//
// A warpgroup decodes BURST_SLICES slices, each 16 deep, while the tensor cores work on the burst before
// it. So two bursts' operands are live at a time, and a block has an even number of bursts.
// A warp decodes a block the short way where its Decoder's `prepare` allows that.
#pragma once
#include "sm90/decode_operands.cuh"
#include "sm90/sums.cuh"

constexpr int BLOCK_SLICES = BLOCK_COLUMNS / 16, BOX_SLICES = ROW_DEPTH / 16;
static_assert(BLOCK_SLICES % (2 * BURST_SLICES) == 0);

struct DecodingLoop {
  Decoder decoder;

  template <class During, class Issued>
  DEVICE void operator()(Sums& sums, Shared shared, Cursor& cursor, const Tile& tile, int member, During during,
                         Issued issued) const {
    const u64 first_x = operand_descriptor(shared.x(0));
    u32 in_use = 0;
    int step = 0;
    shared.filled(cursor.stage).mark_first_fill(cursor.parity);
#pragma unroll 1
    do {
      shared.filled(cursor.stage).wait(cursor.parity);
      // Unrolled, the compiler decodes so far ahead that it runs out of registers, and serialises wgmma.
#pragma unroll 1
      for (int block = 0; block < STEP_BLOCKS; block++) {
        const u64 x = first_x + cursor.stage * (STAGE_BYTES / 16) + block * (X_BYTES / STEP_BLOCKS / 16);
        const u32 w = shared.w(cursor.stage) + (block * TILE_BLOCKS + member * STACK) * BLOCK_BYTES;
        Codes codes[SLABS];
#pragma unroll
        for (int i = 0; i < SLABS; i++)
          codes[i].read(static_cast<const u8*>(__cvta_shared_to_generic(w)) + i / STACK * W_BYTES + i % STACK * BLOCK_BYTES);
        const bool short_way = decoder.prepare(codes);
#pragma unroll
        for (int slice = 0; slice < BLOCK_SLICES; slice += BURST_SLICES) {
          burst(sums, codes, tile, short_way, x, slice, slice > 0 || block > 0 || step > 0);
          await_wgmma<1>();
          if (slice == 0) release(shared.drained(in_use), block == 0 && step > 0);
        }
      }
      during(step);
      in_use = cursor.stage;
      cursor.advance();
    } while (++step < tile.steps);
    issued();
    sums.finish(shared.drained(in_use));
  }

  DEVICE void burst(Sums& sums, const Codes (&codes)[SLABS], const Tile& tile, bool short_way, u64 x, int first_slice,
                    bool accumulate) const {
    u32 operands[BURST_SLICES * SLABS][4];
    decoder.decode(codes, tile, short_way, first_slice, operands);
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < BURST_SLICES * SLABS; i++) {
      const int slice = first_slice + i / SLABS, byte = slice / BOX_SLICES * BOX_BYTES + slice % BOX_SLICES * 32;
      wgmma(sums.slabs[i % SLABS], operands[i], x + byte / 16, accumulate || i >= SLABS);
    }
    commit_wgmma();
  }
};
