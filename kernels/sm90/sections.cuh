// A grouped convolution, as products that lie side by side. Needs SECTION_SPAN and SECTION_QUARTERS.
//
// A section is one group or a pair of them, and has its own channels of x and its own columns of the output.
// A tile lies within one section, and counts its columns from the start of that. The Result has a row for each
// section of each pixel, and the output's tensor map a plane for each section, so both clip a tile at the
// section's end.
#pragma once
#include "sm90/mainloop.cuh"

// `Whole` is a grid in which each section has SECTION_SPAN columns, so that a band of pixels passes through all the
// sections while L2 holds it. A tile's group becomes its place in the series, times SECTIONS, plus its section.
template <class Whole> struct Sectioned : Whole {
  static_assert(SECTION_SPAN % (TILE_N * CLUSTER_N) == 0);

  DEVICE Sectioned(const Whole& whole) : Whole(whole) {}

  DEVICE Tile tile(u32 index) const {
    Tile tile = Whole::tile(index);
    tile.group = tile.group * SECTIONS + u32(tile.column) / SECTION_SPAN;
    tile.column = u32(tile.column) % SECTION_SPAN;
    return tile;
  }

  // A row that is not stored stays negative.
  DEVICE int output_row(int group, int row) const {
    return Whole::output_row(place_of(group), row) * SECTIONS + section_of(group);
  }
  DEVICE int plane(int group) const { return section_of(group); }
};

// One group, whose channels may end before a stage does. The quarters after them are never read.
struct GroupFactors : Factors {
  static constexpr int QUARTERS = SECTION_QUARTERS;
  using Factors::Factors;
};

// Two groups of 32 channels, which share each row of x. Each has half of the tile's columns, and its filter in
// the first two quarters of their rows. Needs a `wgmma` of half the width.
template <int HALF> struct PairFactors : Factors {
  static_assert(2 * HALF == TILE_N && !SWAPPED && !W_TRANSPOSED && PRODUCTS == 1);
  static constexpr int QUARTERS = 2;
  using Factors::Factors;

  DEVICE void multiply(Sum (&sums)[HALF], u32 stage, int slab, int quarter, bool accumulate) const {
    const u32 offset = stage * (STAGE_BYTES / 16);
#pragma unroll
    for (int half = 0; half < 2; half++)
      wgmma(reinterpret_cast<Sum(&)[HALF / 2]>(sums[half * HALF / 2]),
            slabs + offset + (slab * 64 * ROW_BYTES + (2 * half + quarter) * 32) / 16,
            wide + offset + (half * HALF * ROW_BYTES + quarter * 32) / 16, accumulate);
  }
};
