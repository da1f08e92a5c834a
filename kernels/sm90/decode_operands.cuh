// The operands of a product with a quantised w, whose stages are STEP_BLOCKS of its blocks deep. Needs Blocks.
#pragma once
#include "sm90/matrices.cuh"

constexpr int STEP_BOXES = STEP_BLOCKS * BLOCK_COLUMNS / ROW_DEPTH, BOX_BYTES = TILE_M * ROW_BYTES;
constexpr int TILE_BLOCKS = TILE_N / BLOCK_ROWS;
static_assert(X_BYTES == STEP_BOXES * BOX_BYTES && W_BYTES == STEP_BLOCKS * TILE_BLOCKS * BLOCK_BYTES);
static_assert(SWAPPED && CLUSTER_M == 1 && BOX_BYTES / CLUSTER_N % 1024 == 0);

// x, as several of the usual boxes, one after another.
struct DeepRows {
  Rows rows;

  DEVICE void prefetch_descriptors() const { rows.prefetch_descriptors(); }
  DEVICE int bytes(const Tile& tile) const { return STEP_BOXES * rows.bytes(tile); }
  DEVICE void prefetch(const Tile& tile, int step) const {
#pragma unroll
    for (int i = 0; i < STEP_BOXES; i++) rows.prefetch(tile, step * STEP_BOXES + i);
  }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
#pragma unroll
    for (int i = 0; i < STEP_BOXES; i++) rows.load(tile, step * STEP_BOXES + i, destination + i * BOX_BYTES, landed);
  }
};

// The same for a grouped product, whose boxes are all whole.
template <class Whole> struct DeepBoxes : Whole {
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
#pragma unroll
    for (int i = 0; i < STEP_BOXES; i++) Whole::load(tile, step * STEP_BOXES + i, destination + i * BOX_BYTES, landed);
  }
};
template <class Whole> DeepBoxes(Whole) -> DeepBoxes<Whole>;

// w, which lands as [PRODUCTS][STEP_BLOCKS][TILE_BLOCKS] blocks. A tile's are contiguous, so they need no map.
// Blocks past the last row are not loaded, and what lies in their place reaches no stored output.
struct QuantizedWeights {
  Blocks weights[PRODUCTS];

  DEVICE int run_bytes(const Tile& tile) const {
    return max(0, min(ceil_div(weights[0].rows, BLOCK_ROWS) - tile.column / BLOCK_ROWS, TILE_BLOCKS)) * BLOCK_BYTES;
  }

  // Calls `visit(source, offset in the stage)` for each contiguous run.
  template <class Visit> DEVICE void each_run(const Tile& tile, int step, Visit visit) const {
    if (CLUSTER_N > 1 && run_bytes(tile) == 0) return;
#pragma unroll
    for (int i = 0; i < PRODUCTS * STEP_BLOCKS; i++)
      visit(weights[i / STEP_BLOCKS].block(tile.column, (step * STEP_BLOCKS + i % STEP_BLOCKS) * BLOCK_COLUMNS),
            i * TILE_BLOCKS * BLOCK_BYTES);
  }

  DEVICE void prefetch_descriptors() const {}
  DEVICE int bytes(const Tile& tile) const { return PRODUCTS * STEP_BLOCKS * run_bytes(tile); }
  DEVICE void prefetch(const Tile& tile, int step) const {
    each_run(tile, step, [&](const u8* source, int) { prefetch_bytes(source, run_bytes(tile)); });
  }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
    const auto load = [&](bool read_once) {
      each_run(tile, step, [&](const u8* source, int offset) { load_bytes(source, run_bytes(tile), destination + offset, landed, read_once); });
    };
    if (tile.sole) load(true);
    else load(false);
  }
};

// A stack of experts, each of whole blocks. A tile that overhangs one reads on into the next, and stores none of that.
struct QuantizedExperts {
  QuantizedWeights stack;
  int rows;  // of each

  DEVICE Tile in_stack(Tile tile) const {
    tile.column += tile.group * rows;
    return tile;
  }

  DEVICE void prefetch_descriptors() const {}
  DEVICE int bytes(const Tile& tile) const { return stack.bytes(in_stack(tile)); }
  DEVICE void prefetch(const Tile& tile, int step) const { stack.prefetch(in_stack(tile), step); }
  DEVICE void load(const Tile& tile, int step, u32 destination, Barrier landed) const {
    stack.load(in_stack(tile), step, destination, landed);
  }
};
