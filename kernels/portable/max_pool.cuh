// The anchor of `pointwise` for max pooling. Needs Element, Image, CHANNELS and ALIGNMENT.
#pragma once
#include "portable/pointwise.cuh"

struct MaxPool {
  using Run = Vector<Element, RUN>;
  const Element* x;

  // A tap in the padding reads the nearest pixel, which is in the window too. So no load has a condition.
  DEVICE Run tap_run(const Point& at, int tap, int column) const {
    using H = Image::H;
    using W = Image::W;
    const int h = max(0, min(H::input(at.height, tap / W::TAPS), H::SIZE - 1));
    const int w = max(0, min(W::input(at.width, tap % W::TAPS), W::SIZE - 1));
    const int row = (at.image * H::SIZE + h) * W::SIZE + w;
    return load_run<RUN, ALIGNMENT, true>(x + i64(row) * CHANNELS, column, CHANNELS);
  }

  DEVICE static Run greater(const Run& first, const Run& second) {
    Run most;
    if constexpr (sizeof(Element) == 2 && RUN % 2 == 0 && SAME<Real, f32>) {
#pragma unroll
      for (int i = 0; i < RUN / 2; i++) {
        if (SAME<Element, f16>)
          asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(most.words[i]) : "r"(first.words[i]), "r"(second.words[i]));
        else
          asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(most.words[i]) : "r"(first.words[i]), "r"(second.words[i]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const auto value = widen(second[i]);
        most.put(i, exceeds(value, widen(first[i])) ? second[i] : first[i]);
      }
    }
    return most;
  }

  DEVICE void operator()(int row, int column, Real (&values)[RUN]) const {
    const Point at = Image::output_point(row);
    Run most = tap_run(at, 0, column);
#pragma unroll(Image::TAPS <= 16 ? Image::TAPS : 8)
    for (int tap = 1; tap < Image::TAPS; tap++) most = greater(most, tap_run(at, tap, column));
#pragma unroll
    for (int i = 0; i < RUN; i++) values[i] = widen(most[i]);
  }
};

// The image's end was written last, so it is the part most likely to be in L2 still.
template <> constexpr bool BACKWARDS<MaxPool> = true;
