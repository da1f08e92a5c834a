// The anchor for `pointwise` that gives a quantised weight's values, for readers that cannot decode it.
#pragma once
#include "common/blocks.cuh"
#include "portable/pointwise.cuh"

static_assert(RUN == 8, "a run is one pair from each lane");

DEVICE f32 code_value(u32 code) {
  if constexpr (!FLOAT_CODES) return int(code) - CODE_BIAS;
  else if constexpr (CODE_BITS == 8) return widen(fp8_e4m3{u8(code)});
  else return 0x1p14f * widen(f16{u16((code & 8) << 12 | (code & 7) << 9)});  // the bias is 14 too large
}

struct Dequantized {
  Blocks weight;

  DEVICE void operator()(int row, int column, Real (&values)[RUN]) const {
    const f32 scale = widen(weight.scale(row, column));
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const u32 code = weight.octet(row, column, i / 2)[column % SPAN / 8 * 2 + i % 2];
      if constexpr (has_zeros()) values[i] = widen(narrow<Element>((f32(code) - widen(weight.zero(row, column))) * scale));
      else values[i] = widen(narrow<Element>(code_value(code) * scale));
    }
  }
};
