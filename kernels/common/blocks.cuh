// A quantised weight on the device. Needs Element, Scale, CODE_BITS, FLOAT_CODES, SCALE_COLUMNS and BLOCK_BYTES.
//
// It is [ceil(columns / 128)][ceil(rows / 64)] blocks, so a tile of any height is contiguous. A block holds
// 64 rows by 128 columns in the order in which a tensor core's four lanes for a row want them:
//
//   codes   [1 or 2 planes][64 rows][4 lanes][16 bytes]; a lane has an octet for each span of 32 columns
//   scales  [128 / SCALE_COLUMNS][64 rows], with each row beside the one 8 below, which the same lanes hold
//   zeros   the same again, where unsigned codes have zero points
//
// Signed integer codes are stored with half their range added. Columns past the end are zero, and rows past the
// end are undefined.
#pragma once
#include "common/types.cuh"

constexpr int BLOCK_ROWS = 64, BLOCK_COLUMNS = 128, SPAN = 32;
constexpr int PLANES = CODE_BITS / 4, PLANE_BYTES = BLOCK_ROWS * 64, CODE_BYTES = PLANES * PLANE_BYTES;
constexpr int PLANE_SPANS = BLOCK_COLUMNS / SPAN / PLANES, BLOCK_SCALES = BLOCK_COLUMNS / SCALE_COLUMNS;
constexpr int CODE_BIAS = FLOAT_CODES ? 0 : 1 << (CODE_BITS - 1);

// Functions, since one more constant would change every cubin that locks record.
DEVICE constexpr int scale_count() { return BLOCK_SCALES * BLOCK_ROWS; }
DEVICE constexpr bool has_zeros() { return BLOCK_BYTES == CODE_BYTES + 2 * scale_count() * sizeof(Scale); }
static_assert(has_zeros() || BLOCK_BYTES == CODE_BYTES + scale_count() * sizeof(Scale));

// A lane's codes in a span: a pair of neighbours from each 8 columns. Four-bit neighbours lie 16 bits apart,
// so that one mask moves both into the halves of a register.
struct Octet {
  u32 words[PLANES];

  DEVICE static int column(int lane, int index) { return index / 2 * 8 + lane * 2 + index % 2; }
  DEVICE static int bit(int index) { return CODE_BITS == 4 ? index / 2 * 4 + index % 2 * 16 : index * 8; }

  DEVICE u32 operator[](int index) const { return words[bit(index) / 32] >> bit(index) % 32 & (1 << CODE_BITS) - 1; }
  DEVICE void put(int index, u32 code) { words[bit(index) / 32] |= code << bit(index) % 32; }
};

struct Blocks {
  u8* data;
  int rows;

  DEVICE u8* block(u32 row, u32 column) const {
    return data + u64(column / BLOCK_COLUMNS * ceil_div(rows, BLOCK_ROWS) + row / BLOCK_ROWS) * BLOCK_BYTES;
  }
  // In the span that holds `column`.
  DEVICE Octet& octet(int row, int column, int lane) const {
    const int span = column % BLOCK_COLUMNS / SPAN;
    u8* const codes = block(row, column) + span / PLANE_SPANS * PLANE_BYTES + row % BLOCK_ROWS * 64 + lane * 16;
    return reinterpret_cast<Octet*>(codes)[span % PLANE_SPANS];
  }
  DEVICE Scale& scale(int row, int column) const {
    const int place = row % BLOCK_ROWS / 16 * 16 + row % 8 * 2 + row / 8 % 2;
    Scale* const scales = reinterpret_cast<Scale*>(block(row, column) + CODE_BYTES);
    return scales[column % BLOCK_COLUMNS / SCALE_COLUMNS * BLOCK_ROWS + place];
  }
  DEVICE Scale& zero(int row, int column) const { return (&scale(row, column))[scale_count()]; }
};
