// The anchor for `pointwise` that gives a lossless weight's values, for readers that cannot decode it.
#pragma once
#include "common/lossless.cuh"
#include "portable/pointwise.cuh"

static_assert(RUN == 8, "a run is one pair from each lane");

struct Expanded {
  lossless::Weight weight;

  DEVICE void operator()(int row, int column, Real (&values)[RUN]) const {
#pragma unroll
    for (int i = 0; i < RUN; i += 2) {
      const u32 pair = weight.pair(row, column + i);
      values[i] = widen(bf16{u16(pair)}), values[i + 1] = widen(bf16{u16(pair >> 16)});
    }
  }
};
