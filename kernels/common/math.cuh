// The elementwise functions of the spec language, under their own names. NaN passes through all arithmetic.
//
// The f32 forms use the special-function unit and stay within a few f32 roundings of the true value.
// The f64 forms use the math library and share no approximation with them, so they serve as their check.
#pragma once
#include "common/trigonometry.cuh"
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

template <class Real> DEVICE Real rsqrt(Real x) { return ::rsqrt(x); }
template <class Real> DEVICE Real erf(Real x) { return ::erf(x); }
template <class Real> DEVICE Real asin(Real x) { return ::asin(x); }
template <class Real> DEVICE Real acos(Real x) { return ::acos(x); }
template <class Real> DEVICE Real atan(Real x) { return ::atan(x); }
template <class Real> DEVICE Real sinh(Real x) { return ::sinh(x); }
template <class Real> DEVICE Real cosh(Real x) { return ::cosh(x); }
template <class Real> DEVICE Real asinh(Real x) { return ::asinh(x); }
template <class Real> DEVICE Real acosh(Real x) { return ::acosh(x); }
template <class Real> DEVICE Real atanh(Real x) { return ::atanh(x); }
template <class Real> DEVICE Real log1p(Real x) { return ::log1p(x); }
template <class Real> DEVICE Real expm1(Real x) { return ::expm1(x); }
template <class Real> DEVICE Real floor(Real x) { return ::floor(x); }
template <class Real> DEVICE Real ceil(Real x) { return ::ceil(x); }
template <class Real> DEVICE Real trunc(Real x) { return ::trunc(x); }
template <class Real> DEVICE Real round(Real x) { return ::rint(x); }
template <class Real> DEVICE Real sign(Real x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
template <class Real> DEVICE Real isnan(Real x) { return x != x; }
template <class Real> DEVICE Real isinf(Real x) { return x == x && x - x != 0; }
template <class Real> DEVICE Real maximum(Real a, Real b) { return a > b || a != a ? a : b; }
template <class Real> DEVICE Real minimum(Real a, Real b) { return a < b || a != a ? a : b; }

DEVICE f64 sin(f64 x) { return ::sin(x); }
DEVICE f64 cos(f64 x) { return ::cos(x); }
DEVICE f64 tan(f64 x) { return ::tan(x); }
DEVICE f32 sin(f32 x) { return Angle(x).sine(0); }
DEVICE f32 cos(f32 x) { return Angle(x).sine(1); }
DEVICE f32 tan(f32 x) {
  const Angle angle(x);
  return div(angle.sine(0), angle.sine(1));
}

// The library's result may be a step or two from a power that is a whole number.
template <class Real> DEVICE Real pow(Real a, Real b) {
  const Real power = ::pow(a, b);
  return a == ::rint(a) && b == ::rint(b) && b > 0 ? ::rint(power) : power;
}
// The exponent is a constant below 16 in size, so only the multiplications remain.
template <class Real> DEVICE Real whole_power(Real x, Real exponent) {
  const int count = exponent < 0 ? -exponent : exponent;
  Real power = 1, factor = exponent < 0 ? div(Real(1), x) : x;
#pragma unroll
  for (int bit = 1; bit < 16; bit *= 2, factor *= factor)
    if (count & bit) power *= factor;
  return power;
}

// For a formula that steps at whole numbers, where 41 / 41 must not fall short of 1.
template <class Real> DEVICE Real exact_div(Real a, Real b) { return a / b; }
template <class Real> DEVICE Real exact_sqrt(Real x) { return ::sqrt(x); }

template <class Real> DEVICE Real fmod(Real a, Real b) { return ::fmod(a, b); }
template <class Real> DEVICE Real trunc_divide(Real a, Real b) { return ::trunc(a / b); }
template <class Real> DEVICE Real remainder(Real a, Real b) {
  const Real rest = ::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class Real> DEVICE Real floor_divide(Real a, Real b) {
  const Real rest = b == 0 ? 0 : ::fmod(a, b);
  return ::rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

template <class Real> DEVICE Real hardsigmoid(Real x, Real alpha, Real beta) { return clamp<Real>(::fma(x, alpha, beta), 0, 1); }
template <class Real> DEVICE Real hardswish(Real x) { return x * clamp<Real>((x + 3) * Real(1.0 / 6), 0, 1); }
template <class Real> DEVICE Real elu(Real x, Real alpha) { return x > 0 ? x : alpha * ::expm1(x); }
template <class Real> DEVICE Real softplus(Real x, Real beta, Real threshold) {
  const Real scaled = x * beta;
  return scaled > threshold ? x : (relu(scaled) + ::log1p(exp(-::fabs(scaled)))) * (1 / beta);
}
DEVICE f64 mish(f64 x) { return x * ::tanh(::log1p(::exp(x))); }
DEVICE f32 mish(f32 x) {
  const f32 power = exp(fminf(x, 20)), grown = power * (power + 2);  // tanh(log(1 + p)) is this over 2 more
  return x * (grown * reciprocal(grown + 2));
}

}  // namespace op
