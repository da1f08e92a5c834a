// The anchor of `pointwise` for average pooling, interpolation, and the max poolings that max_pool.cuh cannot do.
// Needs Element, CHANNELS, ALIGNMENT and MAXIMUM.
//
// Each spatial axis has a type with its SIZE, its OUTPUTS and the most TAPS of one. Its `reach` says which pixels an
// output takes along that axis, and their weights. A tap that is left out still reads a pixel, so no load has a condition.
#pragma once
#include "common/math.cuh"
#include "common/window.cuh"
#include "portable/pointwise.cuh"

// Evenly spaced taps of one weight, of which those from 0 to before `stop` are taken.
template <int DILATION> struct Stretch {
  int start, stop;
  Real share;

  DEVICE int place(int tap) const { return start + tap * DILATION; }
  DEVICE bool takes(int tap) const { return u32(place(tap)) < u32(stop); }
  DEVICE Real weight(int) const { return share; }
};

// With `ceil_mode` a window may pass the padding, and that part never counts.
template <class Window, bool COUNTS_PADDING> struct Sliding : Window {
  DEVICE Stretch<Window::DILATION> reach(int output) const {
    const int start = Window::input(output, 0), room = COUNTS_PADDING ? Window::PADDING : 0;
    const int count = min(Window::TAPS, Window::SIZE + room - start) + min(start + room, 0);
    return {start, Window::SIZE, op::div(Real(1), Real(count))};
  }
};

template <int SIZE_, int OUTPUTS_, int TAPS_> struct Adaptive {
  static constexpr int SIZE = SIZE_, OUTPUTS = OUTPUTS_, TAPS = TAPS_;

  DEVICE Stretch<1> reach(u64 output) const {
    const int start = output * SIZE / OUTPUTS, stop = ((output + 1) * SIZE + OUTPUTS - 1) / OUTPUTS;
    return {start, stop, op::div(Real(1), Real(stop - start))};
  }
};

// Linear with 2 TAPS, and cubic with 4. Those past an edge take the pixel there.
template <int SIZE_, int OUTPUTS_, int TAPS_> struct Interpolated {
  static constexpr int SIZE = SIZE_, OUTPUTS = OUTPUTS_, TAPS = TAPS_, BEFORE = TAPS / 2 - 1;
  f64 step, origin;  // f32 would misplace the pixels of a long axis

  struct Reach {
    int below;
    Real fraction;

    DEVICE int place(int tap) const { return below + tap - BEFORE; }
    DEVICE bool takes(int) const { return true; }
    DEVICE Real weight(int tap) const {
      const Real distance = fabs(fraction - (tap - BEFORE));
      if (TAPS == 2) return 1 - distance;
      if (tap == 1 || tap == 2) return (Real(1.25) * distance - Real(2.25)) * distance * distance + 1;
      return Real(-0.75) * (distance - 1) * (distance - 2) * (distance - 2);
    }
  };

  DEVICE Reach reach(int output) const {
    const f64 at = op::clamp<f64>(output * step + origin, -BEFORE, SIZE + 1.0), below = floor(at);
    return {int(below), Real(at - below)};
  }
};

template <class D, class H, class W> struct Resample {
  const Element* x;
  D depth;
  H height;
  W width;

  template <class Along, class Reach> DEVICE static int inside(const Reach& reach, int tap) {
    return max(0, min(reach.place(tap), Along::SIZE - 1));
  }

  DEVICE void operator()(u32 row, int column, Real (&values)[RUN]) const {
    constexpr int LINES = D::TAPS * H::TAPS, LINES_AT_ONCE = W::TAPS <= 16 / LINES ? LINES : 1;
    constexpr int TAPS_AT_ONCE = W::TAPS <= 16 ? W::TAPS : 8;
    const u32 plane = row / W::OUTPUTS / H::OUTPUTS, image = plane / D::OUTPUTS;
    const auto d = depth.reach(plane % D::OUTPUTS);
    const auto h = height.reach(row / W::OUTPUTS % H::OUTPUTS);
    const auto w = width.reach(row % W::OUTPUTS);
    if constexpr (MAXIMUM)
#pragma unroll
      for (Real& value : values) value = __uint_as_float(0xFF800000);
#pragma unroll LINES_AT_ONCE
    for (int line = 0; line < LINES; line++) {
      const int outer = line / H::TAPS, inner = line % H::TAPS;
      const int first = ((image * D::SIZE + inside<D>(d, outer)) * H::SIZE + inside<H>(h, inner)) * W::SIZE;
#pragma unroll TAPS_AT_ONCE
      for (int tap = 0; tap < W::TAPS; tap++) {
        const auto run = load_run<RUN, ALIGNMENT, true>(x + i64(first + inside<W>(w, tap)) * CHANNELS, column, CHANNELS);
        const Real weight = d.weight(outer) * h.weight(inner) * w.weight(tap);
        const bool taken = d.takes(outer) && h.takes(inner) && w.takes(tap);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          const Real value = widen(run[i]), joined = MAXIMUM ? op::maximum(values[i], value) : fma(value, weight, values[i]);
          values[i] = taken ? joined : values[i];
        }
      }
    }
  }
};
