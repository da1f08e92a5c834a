// The anchor that sums the rows of a token's TOP_K experts, by their weights.
// Needs Element, Weight, COLUMNS and ALIGNMENT.
#pragma once
#include "portable/pointwise.cuh"

struct Combine {
  const Element* rows;
  const Weight* weights;
  const i32* places;

  DEVICE void operator()(int token, int column, Real (&sums)[RUN]) const {
#pragma unroll 8
    for (int choice = 0; choice < TOP_K; choice++) {
      const i64 at = i64(token) * TOP_K + choice;
      const auto run = load_run<RUN, ALIGNMENT, true>(rows + i64(places[at]) * COLUMNS, column, COLUMNS);
#pragma unroll
      for (int i = 0; i < RUN; i++) sums[i] = fma(Real(weights[at]), Real(widen(run[i])), sums[i]);
    }
  }
};
