// The core for true f32, and for f64 where tensor cores do not speed it: fused multiply-adds in rising K.
#pragma once
#include "portable/gemm/panel.cuh"

constexpr int SLICES = STEP_BYTES / 16, SLICE = DEPTH / SLICES;

using Sum = XElement;
struct alignas(16) Terms { Sum at[SLICE]; };
// A lane's two rows of a fragment, or its two columns.
struct XFragment { Terms pair[2]; };
struct WFragment { Terms pair[2]; };

template <class Panel> DEVICE Terms load_terms(Panel panel, u32 row, int more_rows, int slice) {
  if constexpr (Panel::TRANSPOSED) {
    Terms terms;
#pragma unroll
    for (int k = 0; k < SLICE; k++) terms.at[k] = *panel.element(row, 0, more_rows, slice * SLICE + k);
    return terms;
  } else {
    return *reinterpret_cast<const Terms*>(panel.element(row, 0, more_rows, slice * SLICE));
  }
}

DEVICE void load_fragments(XFragment (&x)[DOWN], XPanel panel, int slice) {
#pragma unroll
  for (int i = 0; i < 2 * DOWN; i++) x[i / 2].pair[i % 2] = load_terms(panel, warp_row() + lane() / 4, 8 * i, slice);
}

DEVICE void load_fragments(WFragment (&w)[ACROSS], WPanel panel, int slice) {
#pragma unroll
  for (int j = 0; j < 2 * ACROSS; j++)
    w[j / 2].pair[j % 2] = load_terms(panel, warp_column() + lane() % 4 * 2 + j % 2, j / 2 * 8, slice);
}

DEVICE void multiply(Sum (&sums)[4], const XFragment& x, const WFragment& w) {
#pragma unroll
  for (int k = 0; k < SLICE; k++)
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = fma(x.pair[i / 2].at[k], w.pair[i % 2].at[k], sums[i]);
}
