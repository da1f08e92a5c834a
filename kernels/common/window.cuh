// The geometry of a convolution or a pooling over channels-last images.
// Images of fewer than three spatial axes have outer ones of size 1.
#pragma once
#include "common/types.cuh"

template <int SIZE_, int OUTPUTS_, int TAPS_, int STRIDE_, int PADDING_, int DILATION_> struct Axis {
  static constexpr int SIZE = SIZE_, OUTPUTS = OUTPUTS_, TAPS = TAPS_, STRIDE = STRIDE_;
  static constexpr int PADDING = PADDING_, DILATION = DILATION_;

  // The input position under a tap of an output's window. It may lie in the padding.
  DEVICE static int input(int output, int tap) { return output * STRIDE - PADDING + tap * DILATION; }
  DEVICE static bool inside(int position) { return u32(position) < SIZE; }

  // The output whose window has this tap over `position`, or -1.
  DEVICE static int output(int position, int tap) {
    const int distance = position - input(0, tap);
    return distance >= 0 && distance % STRIDE == 0 && distance / STRIDE < OUTPUTS ? distance / STRIDE : -1;
  }
};

struct Point { int image, depth, height, width; };

template <class Depth, class Height, class Width> struct Geometry {
  using D = Depth;
  using H = Height;
  using W = Width;
  static constexpr int TAPS = D::TAPS * H::TAPS * W::TAPS;
  static constexpr int PIXELS = D::SIZE * H::SIZE * W::SIZE, OUTPUTS = D::OUTPUTS * H::OUTPUTS * W::OUTPUTS;

  template <u32 DEPTH, u32 HEIGHT, u32 WIDTH> DEVICE static Point unravel(u32 index) {
    return {int(index / (DEPTH * HEIGHT * WIDTH)), int(index / (HEIGHT * WIDTH) % DEPTH), int(index / WIDTH % HEIGHT),
            int(index % WIDTH)};
  }
  DEVICE static Point input_point(int row) { return unravel<D::SIZE, H::SIZE, W::SIZE>(row); }
  DEVICE static Point output_point(int row) { return unravel<D::OUTPUTS, H::OUTPUTS, W::OUTPUTS>(row); }
  DEVICE static Point tap_point(int tap) { return unravel<D::TAPS, H::TAPS, W::TAPS>(tap); }

  // The input's row under a tap of the output's row, or -1 in the padding.
  DEVICE static int input_row(int row, int tap) { return input_row(output_point(row), tap_point(tap)); }
  DEVICE static int input_row(const Point& at, const Point& offset) {
    const int d = D::input(at.depth, offset.depth), h = H::input(at.height, offset.height);
    const int w = W::input(at.width, offset.width);
    if (!D::inside(d) || !H::inside(h) || !W::inside(w)) return -1;
    return ((at.image * D::SIZE + d) * H::SIZE + h) * W::SIZE + w;
  }

  // The output's row that has this tap over the input's row, or -1.
  DEVICE static int output_row(int row, int tap) {
    const Point at = input_point(row), offset = tap_point(tap);
    const int d = D::output(at.depth, offset.depth), h = H::output(at.height, offset.height);
    const int w = W::output(at.width, offset.width);
    return (d | h | w) < 0 ? -1 : ((at.image * D::OUTPUTS + d) * H::OUTPUTS + h) * W::OUTPUTS + w;
  }
};
