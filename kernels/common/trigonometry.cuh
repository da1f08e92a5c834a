// The sine and cosine of any f32. The math library's keep an array on the stack for large arguments.
#pragma once
#include "common/types.cuh"

// An angle as a count of quarter turns, and the rest, which is within an eighth of a turn of 0.
struct Angle {
  u32 quarters;
  f32 rest;

  DEVICE explicit Angle(f32 x) {
    if (fabsf(x) < 0x1p16f) {
      const f32 count = rintf(x * 0.636619772f);  // a quarter turn is then taken off in three parts
      quarters = i32(count);
      rest = fmaf(count, 0x1.ee59dap-50f, fmaf(count, 0x1.777a5cp-25f, fmaf(count, -0x1.921fb6p+0f, x)));
      return;
    }
    // x is a whole number times a power of two. That power picks the 96 bits of 1 / 2π that give a fraction of a turn.
    const u32 bits = __float_as_uint(x), whole = bits & 0x7FFFFF | 0x800000, skipped = (bits >> 23 & 0xFF) - 126;
    const auto part = [&](u32 index) {
      return __funnelshift_l(word(skipped / 32 + index + 1), word(skipped / 32 + index), skipped);
    };
    const u64 turns = whole * (u64(part(0)) << 32 | part(1)) + __umulhi(whole, part(2));
    const u64 phase = x < 0 ? -turns : turns;
    quarters = phase + (1ull << 61) >> 62;
    rest = fmaf(f32(i64(phase << 2)), 1.57079633f * 0x1p-64f, x - x);  // which is NaN for an infinity
  }

  // Of 1 / 2π, after 24 bits of zeros.
  DEVICE static u32 word(u32 index) {
    const u32 low = index & 2 ? (index & 1 ? 0x09d5f47d : 0x91054a7f) : index & 1 ? 0xbe60db93 : 0x00000028;
    const u32 high = index & 2 ? (index & 1 ? 0x9458eaf7 : 0x10e4107f) : index & 1 ? 0xd8a5664f : 0x4d377036;
    return index & 4 ? high : low;
  }

  // Of this angle and `ahead` more quarter turns, by Taylor's series.
  DEVICE f32 sine(u32 ahead) const {
    const f32 square = rest * rest;
    const f32 odd = fmaf(fmaf(fmaf(square, 1.f / 362880, -1.f / 5040), square, 1.f / 120), square, -1.f / 6);
    const f32 even = fmaf(fmaf(fmaf(square, 1.f / 40320, -1.f / 720), square, 1.f / 24), square, -0.5f);
    const f32 value = quarters + ahead & 1 ? fmaf(even, square, 1) : fmaf(odd * square, rest, rest);
    return quarters + ahead & 2 ? -value : value;
  }
};
