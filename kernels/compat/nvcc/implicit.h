// What nvcc's implicit <cuda_runtime.h> gives a source, through the host's C library, and NVRTC does not.
#pragma once

#include <cuda_runtime.h>
#include <cuda_device_runtime_api.h>
#include <limits.h>
#include <math.h>

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef long ssize_t;

#define LONG_MIN (-LONG_MAX - 1)
#define LONG_MAX 0x7fffffffffffffffL
#define ULONG_MAX 0xffffffffffffffffUL
#define CHAR_MIN ((char)-1 < 0 ? SCHAR_MIN : 0)
#define CHAR_MAX ((char)-1 < 0 ? SCHAR_MAX : UCHAR_MAX)
#define RAND_MAX 2147483647
#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
#define __extension__
#define offsetof(type, member) ((::size_t)__INTADDR__(&((type*)0)->member))

// Left undefined, these would all be 0 in an #if, and so equal.
#define __ORDER_LITTLE_ENDIAN__ 1234
#define __ORDER_BIG_ENDIAN__ 4321
#define __BYTE_ORDER__ __ORDER_LITTLE_ENDIAN__

#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define MAXFLOAT 3.40282347e+38f
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

// The host compiler's built-in functions that constant expressions use.
constexpr int __builtin_popcountll(unsigned long long x) { return x ? 1 + __builtin_popcountll(x & (x - 1)) : 0; }
constexpr int __builtin_ctzll(unsigned long long x) { return __builtin_popcountll(~x & (x - 1)); }
constexpr int __builtin_clzll(unsigned long long x) { return x ? __builtin_clzll(x >> 1) - 1 : 64; }
constexpr int __builtin_popcount(unsigned x) { return __builtin_popcountll(x); }
constexpr int __builtin_ctz(unsigned x) { return __builtin_ctzll(x); }
constexpr int __builtin_clz(unsigned x) { return __builtin_clzll(x) - 32; }

// NVRTC has each function for float and for double. C++ computes integers, and mixed arguments, in double.
namespace kimectl_math {

template <bool> struct if_so {};
template <> struct if_so<true> { typedef void type; };
template <class A, class B> struct same { enum { value = false }; };
template <class A> struct same<A, A> { enum { value = true }; };

template <class T> struct number { enum { whole = false, real = false }; };
#define KIMECTL_NUMBER(T, is_whole) \
  template <> struct number<T> { enum { whole = is_whole, real = !is_whole }; };
#define KIMECTL_WHOLE(T) KIMECTL_NUMBER(signed T, true) KIMECTL_NUMBER(unsigned T, true)
KIMECTL_WHOLE(char) KIMECTL_WHOLE(short) KIMECTL_WHOLE(int) KIMECTL_WHOLE(long) KIMECTL_WHOLE(long long)
KIMECTL_NUMBER(bool, true) KIMECTL_NUMBER(char, true) KIMECTL_NUMBER(float, false) KIMECTL_NUMBER(double, false)

template <class A, class B, class C = A>
struct if_mixed : if_so<(number<A>::whole || number<A>::real) && (number<B>::whole || number<B>::real) &&
                        (number<C>::whole || number<C>::real) &&
                        (number<A>::whole || !same<A, B>::value || !same<A, C>::value)> {};

}  // namespace kimectl_math

// The compile gives every pow in the file another name, so these take the place of NVRTC's own.
extern "C" __device__ double __nv_pow(double, double);
extern "C" __device__ __forceinline__ double pow(double a, double b) { return __nv_pow(a, b); }
__device__ __forceinline__ float pow(float a, float b) { return powf(a, b); }

#define KIMECTL_UNARY(name)                                                            \
  namespace kimectl_math {                                                             \
  template <class A, class = typename if_so<number<A>::whole>::type>                   \
  __device__ auto name(A a) -> decltype(::name(0.0)) { return ::name((double)a); }     \
  }                                                                                    \
  using kimectl_math::name;                                                            \
  namespace std { using ::name; }
#define KIMECTL_MIXED(name)                                                            \
  namespace kimectl_math {                                                             \
  template <class A, class B, class = typename if_mixed<A, B>::type>                   \
  __device__ double name(A a, B b) { return ::name((double)a, (double)b); }            \
  }                                                                                    \
  using kimectl_math::name;
#define KIMECTL_REAL(name) KIMECTL_UNARY(name) namespace std { using ::name##f; }
#define KIMECTL_BINARY(name) KIMECTL_MIXED(name) namespace std { using ::name; using ::name##f; }

KIMECTL_REAL(sin) KIMECTL_REAL(cos) KIMECTL_REAL(tan) KIMECTL_REAL(asin) KIMECTL_REAL(acos) KIMECTL_REAL(atan)
KIMECTL_REAL(sinh) KIMECTL_REAL(cosh) KIMECTL_REAL(tanh) KIMECTL_REAL(asinh) KIMECTL_REAL(acosh) KIMECTL_REAL(atanh)
KIMECTL_REAL(exp) KIMECTL_REAL(exp2) KIMECTL_REAL(expm1) KIMECTL_REAL(log) KIMECTL_REAL(log2) KIMECTL_REAL(log10)
KIMECTL_REAL(log1p) KIMECTL_REAL(logb) KIMECTL_REAL(ilogb) KIMECTL_REAL(sqrt) KIMECTL_REAL(cbrt) KIMECTL_REAL(erf)
KIMECTL_REAL(erfc) KIMECTL_REAL(tgamma) KIMECTL_REAL(lgamma) KIMECTL_REAL(fabs) KIMECTL_REAL(ceil)
KIMECTL_REAL(floor) KIMECTL_REAL(trunc) KIMECTL_REAL(round) KIMECTL_REAL(lround) KIMECTL_REAL(llround)
KIMECTL_REAL(rint) KIMECTL_REAL(lrint) KIMECTL_REAL(llrint) KIMECTL_REAL(nearbyint)
KIMECTL_UNARY(isnan) KIMECTL_UNARY(isinf) KIMECTL_UNARY(isfinite) KIMECTL_UNARY(signbit)
KIMECTL_BINARY(atan2) KIMECTL_BINARY(fmod) KIMECTL_BINARY(remainder) KIMECTL_BINARY(fmax) KIMECTL_BINARY(fmin)
KIMECTL_BINARY(fdim) KIMECTL_BINARY(hypot) KIMECTL_BINARY(copysign) KIMECTL_BINARY(nextafter)
KIMECTL_BINARY(pow)

#define KIMECTL_FIRST(name, Second)                                                    \
  namespace kimectl_math {                                                             \
  template <class A, class = typename if_so<number<A>::whole>::type>                   \
  __device__ double name(A a, Second b) { return ::name((double)a, b); }               \
  }                                                                                    \
  using kimectl_math::name;
KIMECTL_FIRST(ldexp, int) KIMECTL_FIRST(scalbn, int) KIMECTL_FIRST(scalbln, long) KIMECTL_FIRST(frexp, int*)

namespace kimectl_math {
template <class A, class B, class C, class = typename if_mixed<A, B, C>::type>
__device__ double fma(A a, B b, C c) { return ::fma((double)a, (double)b, (double)c); }
template <class A, class B, class = typename if_mixed<A, B>::type>
__device__ double remquo(A a, B b, int* quotient) { return ::remquo((double)a, (double)b, quotient); }
}  // namespace kimectl_math
using kimectl_math::fma;
using kimectl_math::remquo;

namespace std {

using ::scalbln; using ::abs; using ::labs; using ::llabs; using ::fma; using ::fmaf; using ::frexp; using ::frexpf;
using ::ldexp; using ::ldexpf; using ::modf; using ::modff; using ::scalbn; using ::scalbnf; using ::remquo;
using ::remquof; using ::nan; using ::nanf; using ::size_t; using ::ptrdiff_t; using ::clock_t; using ::clock;
using ::malloc; using ::free; using ::memcpy; using ::memset; using ::printf;
typedef decltype(nullptr) nullptr_t;

}  // namespace std

#undef KIMECTL_NUMBER
#undef KIMECTL_WHOLE
#undef KIMECTL_UNARY
#undef KIMECTL_MIXED
#undef KIMECTL_REAL
#undef KIMECTL_BINARY
#undef KIMECTL_FIRST
