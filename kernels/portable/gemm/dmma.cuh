// The core for f64: CUTLASS's warp-wide MMA, 4 of K at a time.
#pragma once
#include <cutlass/arch/memory_sm80.h>
#include <cutlass/arch/mma.h>

#include "portable/gemm/panel.cuh"

#ifdef CUTLASS_ARCH_MMA_SM90_F64_MMA_ENABLED
constexpr int MMA_ROWS = 16;
#else
constexpr int MMA_ROWS = 8;
#endif
constexpr int SLICES = DEPTH / 4;

using Sum = f64;
using Mma = cutlass::arch::Mma<cutlass::gemm::GemmShape<MMA_ROWS, 8, 4>, 32, f64, cutlass::layout::RowMajor, f64,
                               cutlass::layout::ColumnMajor, f64, cutlass::layout::RowMajor,
                               cutlass::arch::OpMultiplyAdd>;
struct XFragment { Mma::FragmentA parts[16 / MMA_ROWS]; };
using WFragment = Mma::FragmentB;

DEVICE void load_fragments(XFragment (&x)[DOWN], XPanel panel, int slice) {
#pragma unroll
  for (int i = 0; i < 2 * DOWN; i++)
    x[i / 2].parts[i % 2 * 8 / MMA_ROWS][i % (MMA_ROWS / 8)] =
        *panel.element(warp_row() + lane() / 4, lane() % 4, 8 * i, 4 * slice);
}

DEVICE void load_fragments(WFragment (&w)[ACROSS], WPanel panel, int slice) {
#pragma unroll
  for (int j = 0; j < ACROSS; j++) w[j][0] = *panel.element(warp_column() + lane() / 4, lane() % 4, 8 * j, 4 * slice);
}

DEVICE void multiply(Sum (&sums)[4], const XFragment& x, const WFragment& w) {
  constexpr int COUNT = MMA_ROWS / 4;
#pragma unroll
  for (int part = 0; part < 4 / COUNT; part++) {
    Mma::FragmentC running;
#pragma unroll
    for (int i = 0; i < COUNT; i++) running[i] = sums[part * COUNT + i];
    Mma()(running, x.parts[part], w, running);
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[part * COUNT + i] = running[i];
  }
}
