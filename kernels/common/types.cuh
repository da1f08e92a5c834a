// Element types and conversions. No CUDA header is included, which keeps a compile near a quarter second.
#pragma once

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct fp8_e4m3 { u8 bits; };
struct fp8_e5m2 { u8 bits; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;
template <class T> constexpr bool IS_INTEGER = SAME<T, i8> || SAME<T, u8> || SAME<T, i32>;

// Written so that it cannot overflow near 2^31.
__host__ __device__ constexpr int ceil_div(int value, int step) { return value / step + (value % step != 0); }

// Fewer instructions than `/` takes. The float's error cannot change the quotient of a dividend below 2^21.
DEVICE u32 quotient(u32 dividend, u32 divisor) {
  if (__builtin_expect(dividend >> 21, 0)) return dividend / divisor;
  f32 inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(f32(divisor)));
  return __float_as_uint(__fmaf_rz(f32(dividend) + 0.5f, inverse, 0x1p23f)) & 0x7FFFFF;
}

// The value of a stored element, exactly, in a built-in type.
template <class T> DEVICE T widen(T value) { return value; }
DEVICE f32 widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE f32 widen(f16 value) {
  f32 result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}
DEVICE f32 widen(fp8_e5m2 value) { return widen(f16{u16(value.bits << 8)}); }
DEVICE f32 widen(fp8_e4m3 value) {
  const u32 magnitude = value.bits & 0x7F, sign = value.bits & 0x80;
  // Placed in an f16, the exponent's bias is 8 too large.
  return 256.0f * widen(f16{u16(magnitude == 0x7F ? 0x7FFF : sign << 8 | magnitude << 7)});
}

// Rounds to the nearest T, ties to even. FP8 and integers saturate.
template <class T> DEVICE T narrow(f64 value);
template <class T> DEVICE T narrow(f32 value) {
  u16 bits;
  if constexpr (SAME<T, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return {bits};
  } else if constexpr (SAME<T, bf16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return {bits};
  } else if constexpr (SAME<T, fp8_e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(value));
    return {u8(bits)};
  } else if constexpr (SAME<T, fp8_e5m2>) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(value));
    return {u8(bits)};
  } else if constexpr (IS_INTEGER<T>) {
    return narrow<T>(f64(value));
  } else {
    return value;
  }
}
template <class T> DEVICE T narrow(i32 value) {
  if constexpr (SAME<T, i32>) return value;
  else return narrow<T>(f64(value));
}
template <class T> DEVICE T narrow(f64 value) {
  if constexpr (IS_INTEGER<T>) {
    const i32 whole = value == value ? __double2int_rn(value) : 0;
    return SAME<T, i8> ? max(-128, min(whole, 127)) : SAME<T, u8> ? max(0, min(whole, 255)) : whole;
  } else if constexpr (sizeof(T) >= 4) {
    return T(value);
  } else {
    // Rounding to odd on the way through f32 makes the two roundings equal to one.
    const f32 truncated = __double2float_rz(value);
    return narrow<T>(__uint_as_float(__float_as_uint(truncated) | (truncated != value)));
  }
}
// An i64 saturates where f64 stops being exact.
template <> DEVICE i64 narrow<i64>(f64 value) { return value == value ? __double2ll_rn(fmax(-0x1p53, fmin(value, 0x1p53))) : 0; }
template <> DEVICE i64 narrow<i64>(f32 value) { return narrow<i64>(f64(value)); }
template <> DEVICE bool narrow<bool>(f64 value) { return value != 0; }
template <> DEVICE bool narrow<bool>(f32 value) { return value != 0; }
