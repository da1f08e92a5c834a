// What an FP8 product's terms are multiplied by, a step at a time.
#pragma once
#include "portable/gemm/tiles.cuh"

struct Unscaled {
  DEVICE Unscaled reader(const Tile&, int, int) const { return {}; }
  DEVICE void advance() {}
  DEVICE f32 factor(int) const { return 1; }
};

// x has a scale for each row and step, and w for each 128 rows and step. They are loaded a step ahead, with no SPLIT.
struct BlockScales {
  static constexpr int W_ROWS = 128;
  const f32 *x, *w;

  struct Reader {
    const f32 *x, *w;
    int rows, steps, step;
    f32 next_x[2 * DOWN], next_w, factors[2 * DOWN];

    DEVICE void fetch() {
      if (step >= steps) return;
#pragma unroll
      for (int i = 0; i < 2 * DOWN; i++)
        next_x[i] = x[min(int(warp_row() + 8 * i + lane() / 4), rows - 1) * steps + step];
      next_w = w[step++];
    }

    DEVICE void advance() {
#pragma unroll
      for (int i = 0; i < 2 * DOWN; i++) factors[i] = next_x[i] * next_w;
      fetch();
    }

    // For this lane's row in the warp's `i`-th eight.
    DEVICE f32 factor(int i) const { return factors[i]; }
  };

  DEVICE Reader reader(const Tile& tile, int columns, int steps) const {
    const int block = min(tile.column + int(warp_column()), columns - 1) / W_ROWS;
    Reader reader{x + i64(tile.row) * steps, w + block * steps, tile.rows, steps};
    reader.fetch();
    return reader;
  }
};
