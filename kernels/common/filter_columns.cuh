// Where each element of a filter [channels][taps] lies among the columns of the product that stands for a
// convolution or its weight gradient.
//
// Each axis's taps are cut into blocks of DEPTH, which portable/space_to_depth.cuh has folded into the channels.
// The blocks along the width are BLOCK_PITCH columns apart, and their lines LINE_PITCH. Columns between hold zeros.
#pragma once
#include "common/types.cuh"

template <u32 TAPS_, u32 DEPTH_> struct Taps {
  static constexpr u32 TAPS = TAPS_, DEPTH = DEPTH_, BLOCKS = ceil_div(TAPS, DEPTH);
};

template <class D, class H, class W, u32 CHANNELS_, u32 BLOCK_PITCH, u32 LINE_PITCH> struct FilterColumns {
  static constexpr u32 CHANNELS = CHANNELS_, TAPS = D::TAPS * H::TAPS * W::TAPS, DEPTH = D::DEPTH * H::DEPTH * W::DEPTH;
  static constexpr u32 COLUMNS = D::BLOCKS * H::BLOCKS * LINE_PITCH;

  DEVICE static u32 column(u32 channel, u32 tap) {
    const u32 d = tap / (H::TAPS * W::TAPS), h = tap / W::TAPS % H::TAPS, w = tap % W::TAPS;
    const u32 folded = (d % D::DEPTH * H::DEPTH + h % H::DEPTH) * W::DEPTH + w % W::DEPTH;
    const u32 line = d / D::DEPTH * H::BLOCKS + h / H::DEPTH;
    return line * LINE_PITCH + w / W::DEPTH * BLOCK_PITCH + folded * CHANNELS + channel;
  }

  // The element in the column `first + offset`, which must lie in the block of `first`, or -1.
  DEVICE static int element(u32 first, u32 offset) {
    const u32 line = first / LINE_PITCH, block = first % LINE_PITCH / BLOCK_PITCH;
    const u32 inner = first % LINE_PITCH % BLOCK_PITCH + offset, folded = DEPTH == 1 ? 0 : inner / CHANNELS;
    const u32 d = line / H::BLOCKS * D::DEPTH + folded / (H::DEPTH * W::DEPTH);
    const u32 h = line % H::BLOCKS * H::DEPTH + folded / W::DEPTH % H::DEPTH, w = block * W::DEPTH + folded % W::DEPTH;
    if (inner >= DEPTH * CHANNELS || d >= D::TAPS || h >= H::TAPS || w >= W::TAPS) return -1;
    return (inner - folded * CHANNELS) * TAPS + (d * H::TAPS + h) * W::TAPS + w;
  }
};
