// A convolution's x, which TMA gathers from the image as it loads. Needs Image, AXES and CHANNELS.
//
// A row is an output pixel. K runs over the filter's taps and, within each, over the channels in steps.
// TMA reads zeros in the padding and past the last channel, where the packed filter has zeros too.
#pragma once
#include "sm90/layout.cuh"
#include "sm90/tma.cuh"

struct Rows {
  // Fetching one tap ahead would gain little, since neighbouring taps share their lines.
  DEVICE static void prefetch(const TensorMap&, int, int) {}

  template <int BLOCKS> DEVICE static void load(const TensorMap& map, int row, int step, u32 destination, Barrier landed) {
    using D = Image::D;
    using H = Image::H;
    using W = Image::W;
    constexpr u32 TAP_STEPS = ceil_div(CHANNELS, STEP_DEPTH);
    const Point at = Image::output_point(row), tap = Image::tap_point(step / TAP_STEPS);
#define LOAD(rank, multicast, operands)                                                                        \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes"      \
               multicast " [%0], " operands ";"                                                                \
               ::"r"(destination), "l"(&map), "r"(landed.address), "r"(step % TAP_STEPS * STEP_DEPTH),         \
               "r"(W::input(at.width, 0)), "r"(H::input(at.height, 0)), "r"(D::input(at.depth, 0)), "r"(at.image), \
               "h"(u16(tap.width * W::DILATION)), "h"(u16(tap.height * H::DILATION)),                          \
               "h"(u16(tap.depth * D::DILATION)), "h"(u16((1 << BLOCKS) - 1)) : "memory")
#define LOAD_FOR_ALL(rank, operands)          \
  if constexpr (BLOCKS == 1) LOAD(rank, "", operands); \
  else LOAD(rank, ".multicast::cluster", operands ", %11")
    if constexpr (AXES == 1) { LOAD_FOR_ALL("3d", "[%1, {%3, %4, %7}], [%2], {%8}"); }
    if constexpr (AXES == 2) { LOAD_FOR_ALL("4d", "[%1, {%3, %4, %5, %7}], [%2], {%8, %9}"); }
    if constexpr (AXES == 3) { LOAD_FOR_ALL("5d", "[%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}"); }
#undef LOAD_FOR_ALL
#undef LOAD
  }
};
