// Stands in for PyTorch's headers. Only host code expands these macros, so they are never compiled: they show which
// types a launch is made for.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <float.h>

// The type that each of PyTorch's enumerators stands for, in a namespace that no source names.
namespace kimectl_torch {
struct ScalarType {
  typedef unsigned char Byte;
  typedef signed char Char;
  typedef short Short;
  typedef int Int;
  typedef long Long;
  typedef float Float;
  typedef double Double;
  typedef bool Bool;
};
namespace at = ::kimectl_torch;
namespace c10 = ::kimectl_torch;
}  // namespace kimectl_torch

#define KIMECTL_FOR(type, ...) { using scalar_t = type; (__VA_ARGS__)(); }
#define KIMECTL_FOR_REALS(...) KIMECTL_FOR(double, __VA_ARGS__) KIMECTL_FOR(float, __VA_ARGS__)
#define KIMECTL_FOR_INTEGERS(...)                                                                     \
  KIMECTL_FOR(uint8_t, __VA_ARGS__) KIMECTL_FOR(int8_t, __VA_ARGS__) KIMECTL_FOR(int16_t, __VA_ARGS__) \
  KIMECTL_FOR(int32_t, __VA_ARGS__) KIMECTL_FOR(int64_t, __VA_ARGS__)
// Such as at::Half, which only PyTorch defines.
#define KIMECTL_FOR_OTHERS(...) KIMECTL_FOR(at::other_types, __VA_ARGS__)

#define AT_DISPATCH_SWITCH(type, name, ...) { __VA_ARGS__ }
#define AT_DISPATCH_CASE(enumerator, ...) KIMECTL_FOR(kimectl_torch::enumerator, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES KIMECTL_FOR_REALS
#define AT_DISPATCH_CASE_INTEGRAL_TYPES KIMECTL_FOR_INTEGERS
#define AT_DISPATCH_FLOATING_TYPES(type, name, ...) { KIMECTL_FOR_REALS(__VA_ARGS__) }
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(type, name, ...) \
  { KIMECTL_FOR_REALS(__VA_ARGS__) KIMECTL_FOR_OTHERS(__VA_ARGS__) }
#define AT_DISPATCH_FLOATING_TYPES_AND(a, ...) AT_DISPATCH_FLOATING_TYPES_AND_HALF(__VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(a, b, ...) AT_DISPATCH_FLOATING_TYPES_AND_HALF(__VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(type, name, ...) { KIMECTL_FOR_INTEGERS(__VA_ARGS__) }
#define AT_DISPATCH_ALL_TYPES(type, name, ...) { KIMECTL_FOR_INTEGERS(__VA_ARGS__) KIMECTL_FOR_REALS(__VA_ARGS__) }
#define AT_DISPATCH_ALL_TYPES_AND(a, type, name, ...) \
  { AT_DISPATCH_ALL_TYPES(type, name, __VA_ARGS__) KIMECTL_FOR_OTHERS(__VA_ARGS__) }
#define AT_DISPATCH_ALL_TYPES_AND2(a, ...) AT_DISPATCH_ALL_TYPES_AND(__VA_ARGS__)
