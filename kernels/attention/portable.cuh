// Attention on any GPU's tensor cores. Each of a block's four warps has 16 of a tile's queries.
//
// Shared memory holds the tile's q and one block each of k and v. A block's v is copied while its scores
// are computed, and the next block's k while its values are weighted.
#pragma once
#include "attention/warps.cuh"

static_assert(THREADS == 128 && TILE_ROWS == 64 && PAGE % TILE_KEYS == 0);

DEVICE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

DEVICE void attend(const Strided<Element>& q, const Strided<Element>& k, const Strided<Element>& v, const Sequences& sequences,
                   const Scoring& scoring, Output* output) {
  extern __shared__ __align__(1024) u8 memory[];
  const SharedTile<TILE_ROWS> queries{u32(__cvta_generic_to_shared(memory))};
  const SharedTile<TILE_KEYS> keys{queries.base + Q_BYTES}, values{keys.base + BLOCK_BYTES};
  allow_next_kernel();
  Walker walker{sequences, blockIdx.x, gridDim.x};
  for (Tile tile = walker.first(); tile.exists(); tile = walker.next()) {
    const auto copy_block = [&](const SharedTile<TILE_KEYS>& to, const Strided<Element>& from, int block) {
      to.copy(key_row(from, tile, PAGE ? sequences.page(tile, block) : 0, block), from.row_stride, tile.lowest(0) - block, tile.keys - block);
    };
    queries.copy(q.row(tile.batch, tile.head, tile.query_start + tile.query), q.row_stride, 0, tile.queries - tile.query);
    copy_block(keys, k, tile.last_block);
    Softmax softmax;
    Sums sums = {};
#pragma unroll 1
    for (int block = tile.last_block; block >= tile.first_block; block -= TILE_KEYS) {
      await_copies();
      copy_block(values, v, block);
      Scores scores = {};
#pragma unroll
      for (int column = 0; column < 16 * SIZE_STEPS; column += 16) {
        u32 left[4];
        queries.load<false, false>(left, threadIdx.x / 32 * 16, column);
        add_scores(scores, left, keys, column);
      }
      await_copies();
      if (block > tile.first_block) copy_block(keys, k, block - TILE_KEYS);
      if constexpr (MASKED) {
        clear_hidden(reinterpret_cast<uint4*>(memory + Q_BYTES + BLOCK_BYTES), scoring, tile, block);
        __syncthreads();
      }
      if (!HAS_WHOLE_BLOCKS || block > tile.whole_to || block < tile.whole_from) score_block(scores, scoring, tile, block);
      add_values(sums, softmax, scores, values);
    }
    store_rows(output, tile, sums, softmax.total);
  }
  if (threadIdx.x < 32) walker.finish();
}
