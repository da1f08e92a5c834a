// From a lossless weight's units to wgmma's register operand. Needs SIBLINGS.
#pragma once
#include "common/lossless.cuh"
#include "sm90/sums.cuh"

constexpr int BLOCK_ROWS = lossless::PADDED_ROWS, BLOCK_COLUMNS = lossless::GROUP;
static_assert(BLOCK_BYTES == BLOCK_ROWS / lossless::UNIT_ROWS * lossless::UNIT_BYTES);

// Eight units make a block.
struct Blocks : lossless::Weight {
  DEVICE u8* block(u32 row, u32 column) const { return unit(row, column); }
};

// A thread's part of one block: its lane of two rows that lie 8 apart.
struct Codes {
  lossless::Lane rows[2];

  DEVICE void read(const u8* block) {
#pragma unroll
    for (int i = 0; i < 2; i++) rows[i].read(block + (threadIdx.x % 128 / 32 * 2 + i) * lossless::UNIT_BYTES);
  }
};

struct Decoder {
  const u8* slots[PRODUCTS][SIBLINGS];

  // The short way is for a warp's rows with no escape and no spill.
  DEVICE static bool prepare(const Codes (&codes)[SLABS]) {
    lossless::Trailer all{0};
#pragma unroll
    for (int i = 0; i < 2 * SLABS; i++) all.bits |= codes[i / 2].rows[i % 2].trailer.bits;
    return __all_sync(~0u, all.is_plain());
  }

  DEVICE void decode(const Codes (&codes)[SLABS], const Tile& tile, bool short_way, int first_slice,
                     u32 (&operands)[BURST_SLICES * SLABS][4]) const {
    u32 pairs[2 * SLABS][2 * BURST_SLICES];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; i++) codes[i / 2].rows[i % 2].scale(2 * first_slice, pairs[i]);
    if (__builtin_expect(!short_way, false)) {
#pragma unroll
      for (int i = 0; i < 2 * SLABS; i++) {
        const auto header = reinterpret_cast<const lossless::Header*>(pick(slots[i / 2 / STACK], tile.group));
        codes[i / 2].rows[i % 2].trailer.mend(header, threadIdx.x % 4, 2 * first_slice, pairs[i]);
      }
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < BURST_SLICES * SLABS; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) operands[i][j] = pairs[i % SLABS * 2 + j % 2][i / SLABS * 2 + j / 2];
      settle(operands[i]);  // keeps the decoding ahead of the fence
    }
  }
};
