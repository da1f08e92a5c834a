// The elementwise functions of the spec language, under their own names. NaN passes through all arithmetic.
//
// The f32 forms use the special-function unit and stay within a few f32 roundings of the true value.
// The f64 forms use the math library and share no approximation with them, so they serve as their check.
#pragma once
#include "common/types.cuh"

namespace op {

template <class Real> DEVICE Real add(Real a, Real b) { return a + b; }
template <class Real> DEVICE Real sub(Real a, Real b) { return a - b; }
template <class Real> DEVICE Real mul(Real a, Real b) { return a * b; }
template <class Real> DEVICE Real mul_no_nan(Real a, Real b) { return a == 0 ? 0 : a * b; }
template <class Real> DEVICE Real neg(Real x) { return -x; }
template <class Real> DEVICE Real abs(Real x) { return ::fabs(x); }
template <class Real> DEVICE Real tanh(Real x) { return ::tanh(x); }
template <class Real> DEVICE Real leaky_relu(Real x, Real slope) { return x < 0 ? x * slope : x; }
template <class Real> DEVICE Real clamp(Real x, Real low, Real high) {
  const Real raised = x < low ? low : x;
  return raised > high ? high : raised;
}
template <class Real> DEVICE Real log(Real x) { return ::log(x); }
template <class Real> DEVICE Real less(Real a, Real b) { return a < b; }
template <class Real> DEVICE Real less_equal(Real a, Real b) { return a <= b; }
template <class Real> DEVICE Real equal(Real a, Real b) { return a == b; }
template <class Real> DEVICE Real not_equal(Real a, Real b) { return a != b; }
template <class Real> DEVICE Real both(Real a, Real b) { return a != 0 && b != 0; }
template <class Real> DEVICE Real either(Real a, Real b) { return a != 0 || b != 0; }
template <class Real> DEVICE Real where(Real condition, Real a, Real b) { return condition != 0 ? a : b; }
template <class T, class Real> DEVICE Real cast(Real x) { return widen(narrow<T>(x)); }

DEVICE f64 div(f64 a, f64 b) { return a / b; }
DEVICE f64 sqrt(f64 x) { return ::sqrt(x); }
DEVICE f64 exp(f64 x) { return ::exp(x); }
DEVICE f64 relu(f64 x) { return x < 0 ? 0 : x; }
DEVICE f64 sigmoid(f64 x) { return 1 / (1 + ::exp(-x)); }
DEVICE f64 gelu(f64 x) { return x * ::normcdf(x); }
DEVICE f64 gelu_tanh(f64 x) { return x / 2 * (1 + ::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))); }

constexpr f32 LOG2_E = 1.4426950408889634f;

DEVICE f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f32 div(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f32 sqrt(f32 x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f32 relu(f32 x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}
DEVICE f32 exp(f32 x) { return ::expf(x); }
DEVICE f32 sigmoid(f32 x) { return reciprocal(1 + power_of_two(-LOG2_E * x)); }
DEVICE f32 gelu_tanh(f32 x) {
  constexpr f32 SCALE = -2 * 0.7978845608028654f * LOG2_E;  // (1 + tanh u) / 2 is sigmoid(2u)
  return x * reciprocal(1 + power_of_two(x * fmaf(x * x, 0.044715f * SCALE, SCALE)));
}
// The normal tail by Abramowitz and Stegun's 26.2.17, which is within 7.5e-8, in half of erff's instructions.
DEVICE f32 gelu(f32 x) {
  constexpr f32 DENSITY = 0.3989422804014327f;
  const f32 t = reciprocal(fmaf(fabsf(x), 0.2316419f, 1));
  f32 series = fmaf(t, 1.330274429f * DENSITY, -1.821255978f * DENSITY);
  series = fmaf(t, series, 1.781477937f * DENSITY);
  series = fmaf(t, series, -0.356563782f * DENSITY);
  series = fmaf(t, series, 0.319381530f * DENSITY);
  const f32 tail = t * series * power_of_two(-0.5f * LOG2_E * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

template <class Real> DEVICE Real silu(Real x) { return x * sigmoid(x); }
template <class Real> DEVICE Real batch_norm(Real x, Real mean, Real variance, Real gamma, Real beta, Real eps) {
  return ::fma(x - mean, gamma * ::rsqrt(variance + eps), beta);
}

}  // namespace op
