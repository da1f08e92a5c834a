// A data gradient as a convolution of dy, with the forward filter read transposed.
// Needs a section's FILTERS, and SECTION_QUARTERS.
//
// Along an axis of stride s, the positions s q + phase of one phase are reached by the same taps, each from
// dy's position q + shift. So each phase is a convolution of stride 1 with only those taps, and no work is
// spent on zeros. A phase that no tap reaches is idle.
#pragma once
#include "sm90/im2col.cuh"

__host__ __device__ constexpr int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

template <class Axis> struct Phase {
  static constexpr int POSITIONS = ceil_div(Axis::SIZE, Axis::STRIDE);
  static constexpr int PERIOD = Axis::STRIDE / common_divisor(Axis::STRIDE, Axis::DILATION);  // of its taps
  int phase, first = Axis::TAPS;

  DEVICE Phase(int phase) : phase(phase) {
#pragma unroll
    for (int tap = 0; tap < PERIOD && tap < Axis::TAPS; tap++)
      if ((phase - Axis::input(0, tap)) % Axis::STRIDE == 0) first = tap;
  }
  DEVICE u32 taps() const { return ceil_div(Axis::TAPS - first, PERIOD); }
  DEVICE int shift(int tap) const { return (phase - Axis::input(0, tap)) / Axis::STRIDE; }
  DEVICE int position(int q) const { return q * Axis::STRIDE + phase; }

  // Takes this axis's tap out of a count over the taps of all axes.
  DEVICE int take_tap(u32& count) const {
    const int tap = first + count % taps() * PERIOD;
    count /= taps();
    return tap;
  }
};

struct Phasing {
  using D = Image::D;
  using H = Image::H;
  using W = Image::W;
  static constexpr u32 FILTER_BLOCKS = ceil_div(FILTERS, ROW_DEPTH);
  Phase<D> depth;
  Phase<H> height;
  Phase<W> width;

  DEVICE Phasing(u32 group)
      : depth(group / (H::STRIDE * W::STRIDE) % D::STRIDE), height(group / W::STRIDE % H::STRIDE), width(group % W::STRIDE) {}

  DEVICE static Point point(int row) { return Image::unravel<Phase<D>::POSITIONS, Phase<H>::POSITIONS, Phase<W>::POSITIONS>(row); }
  DEVICE static int filter(int step) { return step % FILTER_BLOCKS * ROW_DEPTH; }
  DEVICE int steps() const { return depth.taps() * height.taps() * width.taps() * FILTER_BLOCKS; }
  DEVICE Point tap(int step) const {
    u32 count = step / FILTER_BLOCKS;
    const int w = width.take_tap(count), h = height.take_tap(count);
    return {0, depth.take_tap(count), h, w};
  }
};

// The series for a Grid.
struct Phases {
  static constexpr int count = Image::D::STRIDE * Image::H::STRIDE * Image::W::STRIDE;
  static constexpr bool SCATTERED = count > 1;

  DEVICE Span span(int group) const { return {0, Phasing(group).steps()}; }
  DEVICE int output_row(int group, int row) const {
    const Phasing phasing(group);
    const Point at = Phasing::point(row);
    const int d = phasing.depth.position(at.depth), h = phasing.height.position(at.height);
    const int w = phasing.width.position(at.width);
    if (!Image::D::inside(d) || !Image::H::inside(h) || !Image::W::inside(w)) return -1;
    return ((at.image * Image::D::SIZE + d) * Image::H::SIZE + h) * Image::W::SIZE + w;
  }
};

struct Gradients : Tailed {
  Point least;  // shift, where the map's traversal starts

  DEVICE void prefetch(const Tile&, int) const {}
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
    const Phasing phasing(place_of(tile.group));
    const Point tap = phasing.tap(step);
    const Point shift = {0, phasing.depth.shift(tap.depth) - least.depth, phasing.height.shift(tap.height) - least.height,
                         phasing.width.shift(tap.width) - least.width};
    part(tile, [&](const TensorMap& map, int row, int offset) {
      const Point at = Phasing::point(row);
      const Point start = {at.image, at.depth + least.depth, at.height + least.height, at.width + least.width};
      load_pixels<CLUSTER_N>(map, Phasing::filter(step), start, shift, destination + offset, landed,
                             section_of(tile.group));
    });
  }
};

// The packed filter's blocks are squares of filters by channels already. One box takes several, unless
// each section of a block is a plane of the map.
struct FilterSquares {
  static constexpr int BOXES = SECTIONS > 1 ? W_ROWS / 64 : 1;
  const TensorMap& map;

  DEVICE Corner corner(const Tile& tile, int step, int box) const {
    const Point tap = Phasing(place_of(tile.group)).tap(step);
    const int index = (tap.depth * Image::H::TAPS + tap.height) * Image::W::TAPS + tap.width;
    const int block = index * CHANNEL_BLOCKS + u32(tile.column + w_part()) / 64 + box;
    return {0, Phasing::filter(step), block * SECTIONS + section_of(tile.group)};
  }

  DEVICE void prefetch_descriptors() const { map.prefetch_descriptor(); }
  DEVICE int bytes(const Tile&) const { return W_BYTES / 4 * SECTION_QUARTERS; }
  DEVICE void prefetch(const Tile& tile, int step) const {
#pragma unroll
    for (int box = 0; box < BOXES; box++) map.prefetch(corner(tile, step, box));
  }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
#pragma unroll
    for (int box = 0; box < BOXES; box++)
      map.load<CLUSTER_M>(corner(tile, step, box), destination + (w_part() + 64 * box) * ROW_BYTES, landed, tile.sole);
  }
};
