// A convolution's windows, which TMA gathers from the image as it loads.
// Needs Image, AXES, a section's CHANNELS, SECTION_AXIS and SECTION_PITCH.
//
// TMA reads zeros in the padding and past the last channel, where the packed filter has zeros too. With
// SECTION_AXIS, the map's outermost axis is the sections, so that each has a last channel of its own, and the images
// are one more spatial axis. Otherwise a section starts SECTION_PITCH channels after the one before.
#pragma once
#include "sm90/matrices.cuh"

constexpr u32 CHANNEL_BLOCKS = ceil_div(CHANNELS, ROW_DEPTH);

// Loads a run of pixels from `start` on, each moved by `shift`.
template <int BLOCKS>
DEVICE void load_pixels(const TensorMap& map, int channel, Point start, Point shift, u32 destination, Barrier landed,
                        int section) {
  constexpr int MAP_AXES = AXES + SECTION_AXIS;
  static_assert(MAP_AXES <= 3);
  if constexpr (!SECTION_AXIS) channel += section * SECTION_PITCH;
  else if constexpr (AXES == 1) start = {section, 0, start.image, start.width};
  else start = {section, start.image, start.height, start.width};
#define LOAD(rank, multicast, operands)                                                                      \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes"    \
               multicast " [%0], " operands ";"                                                              \
               ::"r"(destination), "l"(&map), "r"(landed.address), "r"(channel), "r"(start.width),           \
               "r"(start.height), "r"(start.depth), "r"(start.image), "h"(u16(shift.width)),                 \
               "h"(u16(shift.height)), "h"(u16(shift.depth)), "h"(u16((1 << BLOCKS) - 1)) : "memory")
#define LOAD_FOR_ALL(rank, operands)                   \
  if constexpr (BLOCKS == 1) LOAD(rank, "", operands); \
  else LOAD(rank, ".multicast::cluster", operands ", %11")
  if constexpr (MAP_AXES == 1) { LOAD_FOR_ALL("3d", "[%1, {%3, %4, %7}], [%2], {%8}"); }
  if constexpr (MAP_AXES == 2) { LOAD_FOR_ALL("4d", "[%1, {%3, %4, %5, %7}], [%2], {%8, %9}"); }
  if constexpr (MAP_AXES == 3) { LOAD_FOR_ALL("5d", "[%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}"); }
#undef LOAD_FOR_ALL
#undef LOAD
}

// What lies under one block of the filter, for the outputs from `pixel` on. Blocks run over the taps and,
// within each, over the channels.
template <int BLOCKS>
DEVICE void load_windows(const TensorMap& map, int pixel, u32 block, u32 destination, Barrier landed, int section = 0) {
  using D = Image::D;
  using H = Image::H;
  using W = Image::W;
  const Point at = Image::output_point(pixel), tap = Image::tap_point(block / CHANNEL_BLOCKS);
  const Point start = {at.image, D::input(at.depth, 0), H::input(at.height, 0), W::input(at.width, 0)};
  const Point shift = {0, tap.depth * D::DILATION, tap.height * H::DILATION, tap.width * W::DILATION};
  load_pixels<BLOCKS>(map, block % CHANNEL_BLOCKS * ROW_DEPTH, start, shift, destination, landed, section);
}

// The forward x: a row is an output pixel, and K runs over the filter's blocks.
struct Windows : Tailed {
  // Fetching one tap ahead would gain little, since neighbouring taps share their lines.
  DEVICE void prefetch(const Tile&, int) const {}
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
    part(tile, [&](const TensorMap& map, int row, int offset) {
      load_windows<CLUSTER_N>(map, row, step, destination + offset, landed, section_of(tile.group));
    });
  }
};

// The weight gradient's w: its columns are the filter's blocks, and K runs over the output pixels.
struct WindowSquares {
  const TensorMap& map;

  DEVICE void prefetch_descriptors() const { map.prefetch_descriptor(); }
  DEVICE int bytes(const Tile&) const { return W_BYTES; }
  DEVICE void prefetch(const Tile&, int) const {}
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
#pragma unroll
    for (int square = 0; square < W_ROWS / 64; square++) {
      const int at = w_part() + 64 * square;
      load_windows<CLUSTER_M>(map, step * ROW_DEPTH, u32(tile.column + at) / 64, destination + at * ROW_BYTES, landed);
    }
  }
};
