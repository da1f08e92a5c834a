// The core for 16-bit, 8-bit and tf32 operands: CUTLASS's warp-wide MMA, 32 bytes of K at a time.
#pragma once
#include <cutlass/arch/memory_sm80.h>
#include <cutlass/arch/mma.h>

#include "portable/gemm/panel.cuh"

template <class T> struct Native { using Type = T; };
template <> struct Native<f32> { using Type = cutlass::tfloat32_t; };
template <> struct Native<f16> { using Type = cutlass::half_t; };
template <> struct Native<bf16> { using Type = cutlass::bfloat16_t; };
template <> struct Native<fp8_e4m3> { using Type = cutlass::float_e4m3_t; };
template <> struct Native<fp8_e5m2> { using Type = cutlass::float_e5m2_t; };

constexpr int SLICES = STEP_BYTES / 32;
constexpr bool INTEGERS = IS_INTEGER<XElement>;
static_assert(sizeof(XElement) == 2 || !(X_TRANSPOSED || W_TRANSPOSED), "ldmatrix transposes only 16-bit elements");

using Sum = cutlass::platform::conditional<INTEGERS, i32, f32>::type;
using Mma = cutlass::arch::Mma<
    cutlass::gemm::GemmShape<16, 8, DEPTH / SLICES>, 32, Native<XElement>::Type, cutlass::layout::RowMajor,
    Native<WElement>::Type, cutlass::layout::ColumnMajor, Sum, cutlass::layout::RowMajor,
    cutlass::platform::conditional<INTEGERS, cutlass::arch::OpMultiplyAddSaturate, cutlass::arch::OpMultiplyAdd>::type>;
using XFragment = cutlass::Array<u32, 4>;
using WFragment = cutlass::Array<u32, 2>;

// Loads COUNT blocks of 8 rows by 16 bytes. Each eight lanes name the first row and the half slice of one.
template <int COUNT, class Panel>
DEVICE cutlass::Array<u32, COUNT> load_blocks(Panel panel, u32 row, u32 half, int more_rows, int slice) {
  cutlass::Array<u32, COUNT> words;
  const u32 k = half * (DEPTH / SLICES / 2), more_k = slice * (DEPTH / SLICES);
  const u32 line = lane() % 8;
  if constexpr (Panel::TRANSPOSED)
    cutlass::arch::ldsm<cutlass::layout::ColumnMajor, COUNT>(words, panel.element(row, k + line, more_rows, more_k));
  else
    cutlass::arch::ldsm<cutlass::layout::RowMajor, COUNT>(words, panel.element(row + line, k, more_rows, more_k));
  if constexpr (SAME<XElement, f32>) {
    // The instruction would cut the low bits off, which shrinks every term.
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      words[i] = cutlass::tfloat32_t::round_half_ulp_truncate(__uint_as_float(words[i])).storage;
  }
  return words;
}

DEVICE void load_fragments(XFragment (&x)[DOWN], XPanel panel, int slice) {
#pragma unroll
  for (int i = 0; i < DOWN; i++) x[i] = load_blocks<4>(panel, warp_row() + (lane() & 8), lane() / 16, 16 * i, slice);
}

DEVICE void load_fragments(WFragment (&w)[ACROSS], WPanel panel, int slice) {
  const u32 half = lane() / 8 % 2;
#pragma unroll
  for (int j = 0; j + 1 < ACROSS; j += 2) {
    const auto pair = load_blocks<4>(panel, warp_column() + lane() / 16 * 8, half, 8 * j, slice);
#pragma unroll
    for (int word = 0; word < 4; word++) w[j + word / 2][word % 2] = pair[word];
  }
  if constexpr (ACROSS % 2) w[ACROSS - 1] = load_blocks<2>(panel, warp_column(), half, WARP_N - 8, slice);
}

DEVICE void multiply(Sum (&sums)[4], const XFragment& x, const WFragment& w) {
  Mma::FragmentC running;
#pragma unroll
  for (int i = 0; i < 4; i++) running[i] = sums[i];
  Mma()(running, reinterpret_cast<const Mma::FragmentA&>(x), reinterpret_cast<const Mma::FragmentB&>(w), running);
#pragma unroll
  for (int i = 0; i < 4; i++) sums[i] = running[i];
}
