// Convolutions and their gradients on the ordinary cores, one element a thread, for any geometry and type.
// In f64 they are the reference that the tensor-core kernel is checked against.
#pragma once
#include "portable/pointwise.cuh"

constexpr int GROUP_CHANNELS = CHANNELS / GROUPS, GROUP_FILTERS = FILTERS / GROUPS;

// In PyTorch's order or, with TILED, as portable/pack.cuh lays a filter out.
DEVICE Real filter_at(const Element* w, i64 filter, int channel, int tap) {
  if (!TILED) return widen(w[(filter * GROUP_CHANNELS + channel) * Image::TAPS + tap]);
  return widen(w[((i64(tap) * ceil_div(GROUP_CHANNELS, 64) + channel / 64) * FILTERS + filter) * 64 + channel % 64]);
}

struct Forward {
  const Element *x, *w;

  DEVICE void operator()(int row, int filter, Real (&sum)[1]) const {
    for (int tap = 0; tap < Image::TAPS; tap++) {
      const i64 source = Image::input_row(row, tap);
      if (source < 0) continue;
      const Element* const pixel = x + source * CHANNELS + filter / GROUP_FILTERS * GROUP_CHANNELS;
      for (int channel = 0; channel < GROUP_CHANNELS; channel++)
        sum[0] = fma(Real(widen(pixel[channel])), filter_at(w, filter, channel, tap), sum[0]);
    }
  }
};

struct DataGradient {
  const Element *dy, *w;

  DEVICE void operator()(int row, int channel, Real (&sum)[1]) const {
    const int first = channel / GROUP_CHANNELS * GROUP_FILTERS;
    for (int tap = 0; tap < Image::TAPS; tap++) {
      const i64 source = Image::output_row(row, tap);
      if (source < 0) continue;
      for (int filter = first; filter < first + GROUP_FILTERS; filter++) {
        const Real gradient = widen(dy[source * FILTERS + filter]);
        sum[0] = fma(gradient, filter_at(w, filter, channel % GROUP_CHANNELS, tap), sum[0]);
      }
    }
  }
};

struct WeightGradient {
  const Element *x, *dy;
  int dy_rows;

  DEVICE void operator()(int row, int column, Real (&sum)[1]) const {
    const i64 index = i64(row) * Image::W::TAPS + column;
    const int tap = index % Image::TAPS, filter = index / Image::TAPS / GROUP_CHANNELS;
    const int channel = filter / GROUP_FILTERS * GROUP_CHANNELS + index / Image::TAPS % GROUP_CHANNELS;
    f64 total = 0;  // one sum over a whole batch is too long for f32
    for (i64 output = 0; output < dy_rows; output++) {
      const i64 source = Image::input_row(output, tap);
      if (source >= 0) total += Real(widen(x[source * CHANNELS + channel])) * widen(dy[output * FILTERS + filter]);
    }
    sum[0] = total;
  }
};
