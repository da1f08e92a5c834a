// Anchors for `pointwise` that pool or rearrange one tensor.
#pragma once
#include "portable/pointwise.cuh"

template <class Image, int CHANNELS, int ALIGNMENT> struct MaxPool {
  const Element* x;

  DEVICE void operator()(int row, int column, Real (&most)[RUN]) const {
#pragma unroll
    for (int i = 0; i < RUN; i++) most[i] = -__uint_as_float(0x7F800000);
    for (int tap = 0; tap < Image::TAPS; tap++) {
      const i64 source = Image::input_row(row, tap);
      if (source < 0) continue;
      const auto run = load_run<RUN, ALIGNMENT, true>(x + source * CHANNELS, column, CHANNELS);
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const Real value = widen(run[i]);
        if (value > most[i] || value != value) most[i] = value;
      }
    }
  }
};

// Each output's window as a row, in a filter's order, which turns a convolution into a plain product.
template <class Image, int CHANNELS> struct Patches {
  const Element* x;

  DEVICE void operator()(int row, int column, Real (&values)[RUN]) const {
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const u32 channel = u32(column + i) / Image::TAPS;
      const i64 source = Image::input_row(row, u32(column + i) % Image::TAPS);
      if (source >= 0 && channel < CHANNELS) values[i] = widen(x[source * CHANNELS + channel]);
    }
  }
};

// Over the middle axis of x seen as [outer, count, inner].
struct Mean {
  const Element* x;
  i64 count, inner, columns;

  DEVICE void operator()(int row, int column, Real (&mean)[RUN]) const {
    const i64 index = row * columns + column;
    const Element* const first = x + index / inner * count * inner + index % inner;
    f64 total = 0;
#pragma unroll 8
    for (i64 i = 0; i < count; i++) total += widen(first[i * inner]);
    mean[0] = total / count;
  }
};

// From [images, channels, pixels].
struct ChannelsLast {
  const Element* x;
  u32 channels, pixels;

  DEVICE void operator()(int row, int channel, Real (&value)[RUN]) const {
    value[0] = widen(x[(i64(row / pixels) * channels + channel) * pixels + row % pixels]);
  }
};
