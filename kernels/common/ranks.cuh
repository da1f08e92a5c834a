// Unsigned integers in the order of floats. The two zeros are equal, NaN is the highest, and none is 0.
#pragma once
#include "common/types.cuh"

DEVICE u32 rank_of(f32 value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0));  // which also gives every NaN the same, positive bits
  return bits ^ (u32(i32(bits) >> 31) | 1u << 31);
}

DEVICE u64 rank_of(f64 value) {
  const u64 bits = __double_as_longlong(__dadd_rn(value, 0));
  return value != value ? ~0ull : bits ^ (u64(i64(bits) >> 63) | 1ull << 63);
}
