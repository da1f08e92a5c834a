// A lossless bf16 weight on the device: every bit of it, in about 12 bits an element.
//
// Values. A group is 128 columns of one row. An element's code is a tiny bf16, with only a sign and the low 11 bits.
// Its value is that times the group's power of two, which is exact, with some bits of the exponent then flipped.
// Few elements have any to flip. A group's trailer lists up to two, its escapes. A group with more is spilled: its
// power is 1, its codes are its elements' own bits, and a cell of the weight's table has the four that each lacks.
//
//   trailer  bits 0-7: the power's exponent field; then two escapes, or the number of the cell
//   escape   bits 0-6: the column; bits 7-11: what to flip in the element's bits 10-14
//   cell     [4 spans][4 lanes] words, each with a nibble for each of the lane's elements in the span
//
// Layout. The slot starts with a table of SLOT_CELLS cells, of which the first is the Header. Then come
// [ceil(columns / 128)][ceil(rows / 64) * 8] units, so a tile of any height is contiguous. A unit has 8 rows' groups:
//
//   codes     [3 planes][8 rows][4 lanes][4 spans] words
//   trailers  [8 rows]
//
// As in a tensor core's operand, a lane has a pair of neighbours from each 8 columns, and so four pairs in a span of
// 32. Each plane has one of them in place, and a third of the last in the bits that a code leaves free.
// Columns past the end are zero, and rows past the end are undefined.
#pragma once
#include "common/types.cuh"

namespace lossless {

constexpr int GROUP = 128, SPAN = 32, SPANS = GROUP / SPAN, PAIRS = 4 * SPANS, PLANES = 3;
constexpr int UNIT_ROWS = 8, PLANE_BYTES = 512, TRAILERS_OFFSET = PLANES * PLANE_BYTES, UNIT_BYTES = TRAILERS_OFFSET + 32;
constexpr int PADDED_ROWS = 64, CELL_WORDS = 16, SLOT_CELLS = 256, UNITS_OFFSET = SLOT_CELLS * CELL_WORDS * 4;
constexpr u32 CODE_MASK = 0x87FF87FF, BIAS = 127, ESCAPE_BITS = 12;

DEVICE u32 rotate(u32 bits, int left) { return __funnelshift_l(bits, bits, left & 31); }
// The compiler would select and then flip, which takes an instruction more.
DEVICE void flip_if(u32 wanted, u32& bits, u32 flips) {
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p xor.b32 %0, %0, %2; }" : "+r"(bits) : "r"(wanted), "r"(flips));
}

DEVICE int column_of(int lane, int pair) { return 8 * pair + 2 * lane; }

// The runtime writes it, as docs/plan-format.md says.
struct alignas(16) Header {
  u32* table;
  u32 cells, spills;

  // A tile may overhang the weight, and so decode any bits at all. Those must not lead outside the table.
  DEVICE bool has(u32 cell) const { return cell < cells; }
  DEVICE u32* word(u32 cell, int span, int lane) const { return table + (cell * CELL_WORDS + lane) + span * 4; }
};

// A cell's word has the nibbles of a span's pair in its bits from 4 * pair, and from 16 more.
DEVICE u32 to_nibbles(u32 values, int pair) { return rotate(values & ~CODE_MASK, 4 * pair - 11); }
DEVICE u32 from_nibbles(u32 nibbles, int pair) { return rotate(nibbles, 11 - 4 * pair) & ~CODE_MASK; }

// A lane's codes in a span.
struct Quad {
  u32 words[PLANES];

  // From a plane's free bits to their place in the last pair. The first plane's cross into the other half.
  DEVICE static int turn(int plane) { return plane == 0 ? 4 : plane == 1 ? -8 : -4; }

  DEVICE static Quad of(const u32 (&codes)[4]) {
    Quad quad;
#pragma unroll
    for (int i = 0; i < PLANES; i++) quad.words[i] = codes[i] | rotate(codes[3], -turn(i)) & ~CODE_MASK;
    return quad;
  }

  DEVICE u32 codes(int pair) const {
    if (pair < PLANES) return words[pair] & CODE_MASK;
    u32 last = 0;
#pragma unroll
    for (int i = 0; i < PLANES; i++) last |= rotate(words[i], turn(i)) & rotate(~CODE_MASK, turn(i));
    return last;
  }
};

struct Escape {
  u32 bits;  // above its own there may be others

  DEVICE static Escape of(int column, u32 flips) { return {column | flips >> 10 << 7}; }
  DEVICE int lane() const { return bits >> 1 & 3; }
  DEVICE int pair() const { return bits >> 3 & PAIRS - 1; }
  DEVICE u32 flips() const { return (bits & 0xF80) << (bits & 1 ? 19 : 3); }  // in its pair
};

struct Trailer {
  u32 bits;

  DEVICE static Trailer of(u32 power, u32 rest) { return {BIAS + power | rest << 8}; }
  // No spill has the cell 0, and no escape flips nothing.
  DEVICE bool is_plain() const { return bits <= 0xFF; }
  DEVICE bool is_spilled() const { return (bits & 0xFF) == BIAS; }
  DEVICE u32 rest() const { return bits >> 8; }

  DEVICE u32 scaled(u32 codes) const {
    const u32 powers = (bits & 0xFF) * 0x800080;
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(codes) : "r"(powers));
    return codes;
#else
    const auto product = [&](u32 code) { return __float_as_uint(__uint_as_float(code) * __uint_as_float(powers << 16)); };
    return product(codes << 16) >> 16 | product(codes & 0xFFFF0000);
#endif
  }

  // Makes values of a lane's scaled pairs from `first` on, which lie in one span or are whole spans.
  template <int COUNT> DEVICE void mend(const Header* header, int lane, int first, u32 (&pairs)[COUNT]) const {
    if (is_plain()) return;
    if (__builtin_expect(is_spilled(), false)) {
      const Header found = *header;
      if (!found.has(rest())) return;
      u32 nibbles[ceil_div(COUNT, 4)];
#pragma unroll
      for (int i = 0; i < COUNT; i += 4) nibbles[i / 4] = __ldg(found.word(rest(), (first + i) / 4, lane));
#pragma unroll
      for (int i = 0; i < COUNT; i++) pairs[i] ^= from_nibbles(nibbles[i / 4], (first + i) % 4);
      return;
    }
    Escape escape{rest()};
#pragma unroll 1
    do {
      const u32 places = u32(escape.lane() == lane) << escape.pair() >> first;
#pragma unroll
      for (int i = 0; i < COUNT; i++) flip_if(places & 1 << i, pairs[i], escape.flips());
    } while (escape.bits >>= ESCAPE_BITS);
  }
};

struct Weight {
  u8* slot;
  int rows;

  DEVICE Header* header() const { return reinterpret_cast<Header*>(slot); }
  DEVICE int padded_rows() const { return ceil_div(rows, PADDED_ROWS) * PADDED_ROWS; }
  DEVICE u8* unit(u32 row, u32 column) const {
    return slot + UNITS_OFFSET + u64(column / GROUP * (padded_rows() / UNIT_ROWS) + row / UNIT_ROWS) * UNIT_BYTES;
  }
  DEVICE u32& word(u32 row, u32 column, int lane, int plane) const {
    return reinterpret_cast<u32*>(unit(row, column) + plane * PLANE_BYTES)[(row % UNIT_ROWS * 4 + lane) * SPANS + column % GROUP / SPAN];
  }
  DEVICE Trailer& trailer(u32 row, u32 column) const {
    return reinterpret_cast<Trailer*>(unit(row, column) + TRAILERS_OFFSET)[row % UNIT_ROWS];
  }

  // The values in an even column and the next.
  DEVICE u32 pair(u32 row, u32 column) const {
    const int lane = column / 2 % 4, index = column % GROUP / 8;
    const Quad quad{{word(row, column, lane, 0), word(row, column, lane, 1), word(row, column, lane, 2)}};
    const u32 codes = index % 4 < PLANES ? word(row, column, lane, index % 4) & CODE_MASK : quad.codes(PLANES);
    const Trailer own = trailer(row, column);
    u32 values[] = {own.scaled(codes)};
    own.mend(header(), lane, index, values);
    return values[0];
  }
};

// A thread's part of a unit in shared memory, when a warp reads all of it.
struct Lane {
  Quad quads[SPANS];
  Trailer trailer;

  // A quarter of a warp reads 128 contiguous bytes, so no banks conflict.
  DEVICE void read(const u8* unit) {
    trailer = reinterpret_cast<const Trailer*>(unit + TRAILERS_OFFSET)[threadIdx.x % 32 / 4];
#pragma unroll
    for (int i = 0; i < PLANES; i++) {
      const uint4 plane = reinterpret_cast<const uint4*>(unit + i * PLANE_BYTES)[threadIdx.x % 32];
      quads[0].words[i] = plane.x, quads[1].words[i] = plane.y, quads[2].words[i] = plane.z, quads[3].words[i] = plane.w;
    }
  }

  // Its pairs from `first` on, which are the values if the trailer is plain.
  template <int COUNT> DEVICE void scale(int first, u32 (&pairs)[COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) pairs[i] = trailer.scaled(quads[(first + i) / 4].codes((first + i) % 4));
  }
};

}  // namespace lossless
