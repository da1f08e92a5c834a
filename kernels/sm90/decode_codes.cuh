// From a quantised weight's codes to wgmma's register operand, two neighbouring elements at a time. Needs SHORTCUT.
//
// Each value is its code, less any zero point, times its scale, rounded once, as on the host.
#pragma once
#include "common/blocks.cuh"
#include "common/vector.cuh"
#include "sm90/sums.cuh"

constexpr bool IS_HALF = SAME<Element, f16>;
static_assert(!SHORTCUT || (CODE_BITS == 4 && !FLOAT_CODES && !has_zeros() && !IS_HALF && BLOCK_SCALES == 1));

DEVICE constexpr u32 both(u32 half) { return half * 0x10001; }

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (IS_HALF) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (IS_HALF) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// `bits & mask | rest`, of which the compiler would make two instructions where both are constants.
DEVICE u32 insert(u32 bits, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(rest));
  return bits;
}

DEVICE u32 move_bits(u32 bits, int from, int to) { return to < from ? bits >> (from - to) : bits << (to - from); }

// An octet's exact codes number 2 * pair and the next, as Elements.
DEVICE u32 nibble_pair(Octet octet, int pair) {
  const int bit = Octet::bit(2 * pair);
  if constexpr (FLOAT_CODES) {
    // With its exponent and mantissa in line with Element's, a code is too small by the biases' difference.
    constexpr int LOWEST = IS_HALF ? 9 : 6;
    const u32 signs = move_bits(octet.words[0], bit + 3, 15) & both(0x8000);
    const u32 tiny = insert(move_bits(octet.words[0], bit, LOWEST), both(7 << LOWEST), signs);
    return multiply_pairs(tiny, both(IS_HALF ? 0x7400 : 0x7E80));  // 2^14 or 2^126
  } else {
    constexpr u32 UNIT_STEPS = IS_HALF ? 0x6400 : 0x4300;  // 1024 or 128, where the mantissa counts ones
    return subtract_pairs(insert(octet.words[0] >> bit, both(15), both(UNIT_STEPS)), both(UNIT_STEPS + CODE_BIAS));
  }
}

// The same for bytes, in f32, since their scales are.
DEVICE void byte_pair(Octet octet, int pair, f32 (&codes)[2]) {
  const u32 word = octet.words[pair / 2];
  if constexpr (FLOAT_CODES) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(word >> pair % 2 * 16)));
    codes[0] = widen(f16{u16(halves)});
    codes[1] = widen(f16{u16(halves >> 16)});
  } else {
#pragma unroll
    for (int i = 0; i < 2; i++)  // as the low byte of 2^23
      codes[i] = __uint_as_float(__byte_perm(word, 0x4B000000, 0x7650 + pair % 2 * 2 + i)) - (0x1p23f + CODE_BIAS);
  }
}

DEVICE u32 repeated(u16 half) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

// A shorter way to the same bf16 values of int4 codes. Masked where it lies, either nibble of a byte is a
// tiny number in proportion to its code. One fused operation scales that up, takes off the bias and rounds.
struct Shortcut {
  u32 offset, factors[2];  // -8, 2^133 and 2^129 times the scale

  // The factors overflow from a scale of 1/32, which few trained weights reach.
  DEVICE static bool suits(u32 two_scales) {
    return !((two_scales & both(0x7FFF)) + both(0x8000 - 0x3D00) & both(0x8000));
  }

  DEVICE void prepare(u16 scale) {
    offset = multiply_pairs(repeated(scale), both(0xC100));
    factors[1] = multiply_pairs(offset, both(0xFE80));
    factors[0] = multiply_pairs(factors[1], both(0x4180));
  }

  DEVICE u32 pair(Octet octet, int pair) const {
    u32 bits = octet.words[0] >> pair / 2 * 8 & both(15 << pair % 2 * 4);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(bits) : "r"(factors[pair % 2]), "r"(offset));
    return bits;
  }
};

template <class S> DEVICE u32 decode_pair(Octet octet, int pair, S scale) {
  if constexpr (CODE_BITS == 4) {
    return multiply_pairs(nibble_pair(octet, pair), repeated(scale.bits));
  } else {
    f32 codes[2];
    byte_pair(octet, pair, codes);
    const f32 values[] = {codes[0] * scale, codes[1] * scale};
    return narrow_run<Element>(values).words[0];
  }
}

// What a field of all zeros reads as, for codes with zero points: 1024, 128 or 2^23, where the mantissa counts ones.
DEVICE constexpr u32 unit_steps() { return CODE_BITS == 8 ? 0x4B000000 : both(IS_HALF ? 0x6400 : 0x4300); }

// `origin` is the zero point with `unit_steps` added, so this takes as many instructions as signed codes do.
template <class S> DEVICE u32 decode_pair(Octet octet, int pair, S scale, S origin) {
  if constexpr (CODE_BITS == 4) {
    const u32 codes = insert(octet.words[0] >> Octet::bit(2 * pair), both(15), unit_steps());
    return multiply_pairs(subtract_pairs(codes, repeated(origin.bits)), repeated(scale.bits));
  } else {
    f32 values[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
      values[i] = (__uint_as_float(__byte_perm(octet.words[pair / 2], unit_steps(), 0x7650 + pair % 2 * 2 + i)) - origin) * scale;
    return narrow_run<Element>(values).words[0];
  }
}

// A thread's part of one block: its lane of two rows that lie 8 apart.
struct Codes {
  uint4 planes[2][PLANES];
  Vector<Scale, 2> scales[BLOCK_SCALES * (1 + has_zeros())];  // and then the zero points' origins
  Shortcut shortcuts[2];

  // A quarter of a warp reads 128 contiguous bytes, so no banks conflict.
  DEVICE void read(const u8* block) {
    const u32 warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * PLANES; i++)
      planes[i % 2][i / 2] = reinterpret_cast<const uint4*>(block + i / 2 * PLANE_BYTES)[warp * 64 + i % 2 * 32 + lane];
#pragma unroll
    for (int i = 0; i < BLOCK_SCALES * (1 + has_zeros()); i++)
      scales[i].read(reinterpret_cast<const Scale*>(block + CODE_BYTES) + i * BLOCK_ROWS + threadIdx.x % 128 / 4 * 2);
    if constexpr (has_zeros())
#pragma unroll
      for (int i = BLOCK_SCALES; i < 2 * BLOCK_SCALES; i++)
#pragma unroll
        for (u32& word : scales[i].words)
          word = CODE_BITS == 4 ? subtract_pairs(word, unit_steps() | both(0x8000)) : __float_as_uint(__uint_as_float(word) + 0x1p23f);
  }

  // For a block with one scale a row. Returns whether this thread may take it.
  DEVICE bool prepare_shortcut() {
#pragma unroll
    for (int row = 0; row < 2; row++) shortcuts[row].prepare(scales[0].words[0] >> 16 * row);
    return Shortcut::suits(scales[0].words[0]);
  }

  // The operand for the block's columns from 16 * slice.
  template <bool SHORT> DEVICE void decode(int slice, u32 (&operand)[4]) const {
    const int span = slice / 2;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 plane = planes[i % 2][span / PLANE_SPANS];
      const u32 words[] = {plane.x, plane.y, plane.z, plane.w};
      Octet octet;
#pragma unroll
      for (int word = 0; word < PLANES; word++) octet.words[word] = words[span % PLANE_SPANS * PLANES + word];
      const int pair = slice % 2 * 2 + i / 2;
      if constexpr (SHORT) operand[i] = shortcuts[i % 2].pair(octet, pair);
      else if constexpr (has_zeros())
        operand[i] = decode_pair(octet, pair, scales[span * SPAN / SCALE_COLUMNS][i % 2],
                                 scales[(BLOCK_COLUMNS + span * SPAN) / SCALE_COLUMNS][i % 2]);
      else operand[i] = decode_pair(octet, pair, scales[span * SPAN / SCALE_COLUMNS][i % 2]);
    }
  }
};

struct Decoder {
  // With SHORTCUT, the short way is for a block whose scales allow it in all of a warp.
  DEVICE static bool prepare(Codes (&codes)[SLABS]) {
    bool short_way = SHORTCUT;
#pragma unroll
    for (int i = 0; i < SLABS; i++) short_way &= codes[i].prepare_shortcut();
    return SHORTCUT && __all_sync(~0u, short_way);
  }

  template <bool SHORT>
  DEVICE static void decode(const Codes (&codes)[SLABS], int first_slice, u32 (&operands)[BURST_SLICES * SLABS][4]) {
#pragma unroll
    for (int i = 0; i < BURST_SLICES * SLABS; i++) {
      codes[i % SLABS].template decode<SHORT>(first_slice + i / SLABS, operands[i]);
      settle(operands[i]);  // keeps the decoding ahead of the fence
    }
  }

  DEVICE static void decode(const Codes (&codes)[SLABS], const Tile&, bool short_way, int first_slice,
                            u32 (&operands)[BURST_SLICES * SLABS][4]) {
    if (short_way) decode<true>(codes, first_slice, operands);
    else decode<false>(codes, first_slice, operands);
  }
};
