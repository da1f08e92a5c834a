// A 16-bit w for gemv.cuh, in rows or TILED. It is the tensor cores' operand of 8 columns.
#pragma once
#include "sm90/gemv.cuh"

constexpr int STEP_BYTES = 128 * TILE_N;
static_assert(CHUNK_BYTES == PRODUCTS * STEPS * STEP_BYTES);

struct PlainWeights {
  const TensorMap* maps[SIBLINGS * PRODUCTS];

  // A warp's part of a tile. A lane has two columns in each eight, of the row `lane / 4`.
  struct Sums {
    f32 units[PRODUCTS][TILE_N / 8][2][4] = {};

    // As the `member`th tile of its batch.
    DEVICE void leave(int warp, int member) const {
      const int row = threadIdx.x % 32 / 4, output = member * TILE_OUTPUTS + row * TILE_N + threadIdx.x % 4 * 2;
      if (row >= TILE_M) return;
#pragma unroll
      for (int unit = 0; unit < PRODUCTS * TILE_N / 8; unit++) {
        const auto& [even, odd] = units[unit / (TILE_N / 8)][unit % (TILE_N / 8)];
        *reinterpret_cast<float2*>(sum_cell(warp, unit / (TILE_N / 8), output + unit % (TILE_N / 8) * 8)) = {even[0] + odd[0], even[1] + odd[1]};
      }
    }
  };

  DEVICE void load(Place at, int chunk, Stage stage) const {
    stage.filled().arrive_expecting(CHUNK_BYTES);
#pragma unroll
    for (int product = 0; product < PRODUCTS; product++)
#pragma unroll
      for (int step = 0; step < (TILED ? 1 : STEPS); step++) {
        const Corner corner = TILED ? Corner{0, at.column, chunk * STEPS} : Corner{chunk * CHUNK + 64 * step, at.column, 0};
        pick(maps, at.sibling + product)->load<1>(corner, stage.data() + (product * STEPS + step) * STEP_BYTES, stage.filled(), true);
      }
  }

  // Any order of K will do if x and w share it, so a lane takes 16 neighbouring columns of each step.
  DEVICE void add(Sums& sums, const Work&, int, int chunk, Stage stage) const {
    const u32 row = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
    const u32 x = shared_address(X_OFFSET) + row % TILE_M * X_PITCH + chunk * (2 * CHUNK), w = stage.data() + row * 128;
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const auto left = load_shared<u32, 4>(x + step * 128 + (first + half) * 16);
#pragma unroll
        for (int unit = 0; unit < PRODUCTS * TILE_N / 8; unit++) {
          const int product = unit / (TILE_N / 8), eight = unit % (TILE_N / 8);
          const auto right = load_shared<u32, 4>(w + (product * STEPS + step) * STEP_BYTES + eight * 1024 + ((first + half) ^ row) * 16);
#pragma unroll
          for (int i = 0; i < 2; i++)
            multiply(sums.units[product][eight][i], {left.words[2 * i], 0, left.words[2 * i + 1], 0}, right.words + 2 * i);
        }
      }
  }
};
