// A convolution's x as a matrix whose rows are the windows of its output pixels.
// Needs Image, GROUPS and a group's CHANNELS.
//
// K follows the filter's order. For a tiled filter that is tap by tap, with the channels rounded up to whole
// steps, and an access is 16 bytes. With CHANNELS_FIRST it is a dense filter's, and an access is one element.
#pragma once
#include "common/window.cuh"
#include "portable/gemm/matrix.cuh"

struct Windows {
  static constexpr int ACCESS = CHANNELS_FIRST ? sizeof(XElement) : 16;
  static constexpr u32 TAP_DEPTH = ceil_div(CHANNELS, DEPTH) * DEPTH;
  using Threads = Share<XPanel, ACCESS>;
  using D = Image::D;
  using H = Image::H;
  using W = Image::W;
  const u8* data;
  i64 image_stride, depth_stride, height_stride, width_stride;  // in bytes

  // A window's first tap, which may lie in the padding.
  struct Corner {
    const u8* address;
    int depth, height, width;
  };

  struct Reader {
    const Windows& x;
    Corner corners[Threads::PASSES];
    int lines;
    u32 k;

    DEVICE void copy(XPanel panel, int part) const {
      const u32 tap = CHANNELS_FIRST ? k % Image::TAPS : k / TAP_DEPTH;
      const u32 channel = CHANNELS_FIRST ? k / Image::TAPS : k % TAP_DEPTH;
      const Point at = Image::tap_point(tap);
      const int depth = at.depth * D::DILATION, height = at.height * H::DILATION, width = at.width * W::DILATION;
      const i64 offset = x.offset(depth, height, width) + channel * i64(sizeof(XElement));
      const int limit = tap < Image::TAPS && channel < CHANNELS ? lines : 0;
      Threads::each(panel, part, [&](int pass, u8* to) {
        const Corner& corner = corners[pass];
        const bool inside = (int(pass * Threads::STRIDE) < limit) & D::inside(corner.depth + depth) &
                            H::inside(corner.height + height) & W::inside(corner.width + width);
        copy_or_zero<ACCESS>(to, corner.address + offset, inside);
      });
    }

    DEVICE void advance(int steps) { k += steps * DEPTH; }
  };

  DEVICE i64 offset(int depth, int height, int width) const {
    return depth * depth_stride + height * height_stride + width * width_stride;
  }

  DEVICE Reader reader(int group, int first, int rows, int) const {
    const u8* channels = data + (GROUPS > 1 ? group * CHANNELS * sizeof(XElement) : 0);
    Reader reader{*this, {}, rows - int(Threads::line()), u32(Threads::byte() / sizeof(XElement))};
#pragma unroll
    for (int pass = 0; pass < Threads::PASSES; pass++) {
      const Point at = Image::output_point(first + Threads::line() + pass * Threads::STRIDE);
      const int depth = D::input(at.depth, 0), height = H::input(at.height, 0), width = W::input(at.width, 0);
      reader.corners[pass] = {channels + at.image * image_stride + offset(depth, height, width), depth, height, width};
    }
    return reader;
  }
};
