// From a quantised weight's codes to wgmma's register operand, two neighbouring elements at a time.
//
// Each value is code times scale, rounded once, as on the host.
#pragma once
#include "common/blocks.cuh"
#include "common/vector.cuh"

constexpr bool IS_HALF = SAME<Element, f16>;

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

template <class S> DEVICE u32 decode_pair(Octet octet, int pair, S scale) {
  if constexpr (CODE_BITS == 4) {
    u32 scales;
    asm("mov.b32 %0, {%1, %1};" : "=r"(scales) : "h"(scale.bits));
    return multiply_pairs(nibble_pair(octet, pair), scales);
  } else {
    f32 codes[2];
    byte_pair(octet, pair, codes);
    const f32 values[] = {codes[0] * scale, codes[1] * scale};
    return narrow_run<Element>(values).words[0];
  }
}

// A thread's part of one block: its lane of two rows that lie 8 apart.
struct Codes {
  uint4 planes[2][PLANES];
  Vector<Scale, 2> scales[BLOCK_SCALES];

  // A quarter of a warp reads 128 contiguous bytes, so no banks conflict.
  DEVICE void read(const u8* block) {
    const u32 warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * PLANES; i++)
      planes[i % 2][i / 2] = reinterpret_cast<const uint4*>(block + i / 2 * PLANE_BYTES)[warp * 64 + i % 2 * 32 + lane];
#pragma unroll
    for (int i = 0; i < BLOCK_SCALES; i++)
      scales[i].read(reinterpret_cast<const Scale*>(block + CODE_BYTES) + i * BLOCK_ROWS + threadIdx.x % 128 / 4 * 2);
  }

  // The operand for the block's columns from 16 * slice.
  DEVICE void decode(int slice, u32 (&operand)[4]) const {
    const int span = slice / 2;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 plane = planes[i % 2][span / PLANE_SPANS];
      const u32 words[] = {plane.x, plane.y, plane.z, plane.w};
      Octet octet;
#pragma unroll
      for (int word = 0; word < PLANES; word++) octet.words[word] = words[span % PLANE_SPANS * PLANES + word];
      operand[i] = decode_pair(octet, slice % 2 * 2 + i / 2, scales[span * SPAN / SCALE_COLUMNS][i % 2]);
    }
  }
};
