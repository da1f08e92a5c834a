// Attention for a few queries of each sequence, as in decoding, on any GPU's tensor cores.
//
// A tile's 16 rows are TILE_ROWS queries of GROUP heads that share their keys, so each key is read once. The
// schedule counts those GROUP heads as one. Every warp has the whole tile, and takes blocks of keys in turn, from
// the last to the first, through a ring of its own. A long sequence is shared by up to SPLIT thread blocks of a
// cluster. How many take part depends only on its length, and their sums are merged in a fixed order.
//
// With APPENDS the launch also writes the new keys and values, both to the cache and straight into the rings,
// whose first filling must reach them all. The older ones are then loaded while the previous kernel runs.
#pragma once
#include "attention/heads.cuh"
#include "attention/warps.cuh"

constexpr int WARPS = THREADS / 32, RING_BYTES = STAGES * 2 * BLOCK_BYTES, QUERY_BYTES = PANELS * 16 * ROW_BYTES;
// A warp leaves each row's sums in its ring. After them come its maximum and total, and then the thread block's.
constexpr int PART_PITCH = SIZE + 8, OWN_TOTALS = SIZE, BLOCK_TOTALS = SIZE + 2;
static_assert(TILE_ROWS * GROUP <= 16 && SIZE % 16 == 0 && 16 * PART_PITCH * sizeof(f32) <= RING_BYTES);
static_assert(PAGE % TILE_KEYS == 0 && !BIASED && !MASKED);

extern __shared__ __align__(1024) u8 memory[];
DEVICE u32 shared_address(int offset) { return __cvta_generic_to_shared(memory) + offset; }
DEVICE SharedTile<TILE_KEYS> held(Kind kind, int warp, int stage) {
  return {shared_address(QUERY_BYTES + warp * RING_BYTES + (2 * stage + (kind == VALUE)) * BLOCK_BYTES)};
}
DEVICE f32* part_row(int warp, int row) { return reinterpret_cast<f32*>(memory + QUERY_BYTES + warp * RING_BYTES) + row * PART_PITCH; }

// Four columns of a row, over some of its keys.
struct Part {
  float2 totals;
  float4 sums;

  // Of the first `count` rows that `row(i)` gives.
  template <int MOST, class Row> DEVICE static Part merged(int count, int totals_at, int column, Row row) {
    Part parts[MOST], whole = {{Softmax::LOWEST, 0}, {}};
#pragma unroll
    for (int i = 0; i < MOST; i++) {
      parts[i] = whole;
      if (i < count) parts[i] = {*reinterpret_cast<const float2*>(row(i) + totals_at), *reinterpret_cast<const float4*>(row(i) + column)};
    }
#pragma unroll
    for (const Part& part : parts) whole.totals.x = fmaxf(whole.totals.x, part.totals.x);
#pragma unroll
    for (const auto& [totals, sums] : parts) {
      const f32 share = op::power_of_two((totals.x - whole.totals.x) * Softmax::AFTER);
      whole.totals.y = fmaf(totals.y, share, whole.totals.y);
      whole.sums = {fmaf(sums.x, share, whole.sums.x), fmaf(sums.y, share, whole.sums.y), fmaf(sums.z, share, whole.sums.z),
                    fmaf(sums.w, share, whole.sums.w)};
    }
    return whole;
  }

  DEVICE void store(Output* output, const Tile& tile, int row, int column) const {
    const f32 factor = totals.y == 0 ? 0 : op::reciprocal(totals.y);
    const f32 values[] = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    narrow_run<Output>(values).write(output + (tile.output_row(tile.query + row / GROUP) * GROUP + row % GROUP) * SIZE + column);
  }
};

// One thread block's work on a tile.
struct Share {
  const Sequences& sequences;
  Tile tile;
  int rank, parts;
  int rows;       // of the tile's 16
  int from, to;   // the keys that its queries see
  int first_new;  // of those, where the cache ends

  // A thread block takes part only if each warp gets `grain` blocks of keys.
  DEVICE Share(const Sequences& sequences, const Tile& tile, int grain) : sequences(sequences), tile(tile), rank(blockIdx.x % SPLIT) {
    const int queries = min(TILE_ROWS, tile.queries - tile.query);
    parts = SPLIT == 1 ? 1 : min(ceil_div((tile.last_block - tile.first_block) / TILE_KEYS + 1, WARPS * grain), SPLIT);
    rows = queries * GROUP, from = tile.lowest(tile.query), to = max(tile.highest(tile.query + queries - 1) + 1, from);
    first_new = APPENDS ? min(max(tile.keys - tile.queries, from), to) : to;
  }

  DEVICE int block(int warp, int step) const { return tile.last_block - ((step * parts + rank) * WARPS + warp) * TILE_KEYS; }

  DEVICE void load(const Strided<Element>& k, const Strided<Element>& v, int warp, int step, int stage) const {
    if (const int start = block(warp, step); start >= tile.first_block) {
      const int page = PAGE ? sequences.page(tile, start) : 0;
      const auto is_old = [&](int key) { return !APPENDS || start + key < first_new || start + key >= to; };
      held(KEY, warp, stage).copy<32>(key_row(k, tile, page, start), k.row_stride, from - start, to - start, is_old);
      held(VALUE, warp, stage).copy<32>(key_row(v, tile, page, start), v.row_stride, from - start, to - start, is_old);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // The tile's queries, and then each new key and its value.
  DEVICE void prepare(const Heads& heads, Element* cache) const {
    const int count = rows + 2 * (to - first_new), column = run_column(), past = tile.keys - tile.queries;
#pragma unroll 1
    for (int first = 0; first + threadIdx.x / 32 * (32 / HEAD_LANES) < count; first += HEADS_AT_ONCE) {
      const int index = first + threadIdx.x / HEAD_LANES, row = min(index, count - 1), key = first_new + (row - rows) / 2;
      const Kind kind = !APPENDS || row < rows ? QUERY : (row - rows) % 2 ? VALUE : KEY;
      const int head = kind == QUERY ? tile.head * GROUP + row % GROUP : tile.kv_head();
      const Run run = heads.read(kind, tile.batch, head, tile.query_start + (kind == QUERY ? tile.query + row / GROUP : key - past));
      if (index >= count || column >= SIZE) continue;
      if (kind == QUERY) {
        SharedTile<16>{shared_address(0)}.put(row, column, run);
        continue;
      }
      const u32 number = u32(tile.last_block + TILE_KEYS - 1 - key) / TILE_KEYS, turn = number / WARPS;
      if (turn % parts != rank) continue;
      held(kind, number % WARPS, turn / parts).put(u32(key) % TILE_KEYS, column, run);
      // The tile that has a token as a query writes it, for the first of the heads that share it.
      if (u32(key - past - tile.query) >= TILE_ROWS || tile.head % (HEADS / KV_HEADS) || !is_sound()) continue;
      if (const int page = sequences.pages.find(tile.sequence, key, sequences.faults); page >= 0)
        run.write(cache + Slot{page, u32(key)}.index(kind == VALUE) + tile.kv_head() * SIZE + column);
    }
  }

  // The schedule has clamped a length that is not, and reports it.
  DEVICE bool is_sound() const { return tile.keys >= tile.queries && sequences.key_ends[tile.sequence] == tile.keys; }

  DEVICE void finish(Output* output) const {
    constexpr int QUADS = SIZE / 4;
#pragma unroll 1
    for (int quad = threadIdx.x; quad < rows * QUADS; quad += THREADS) {
      const int row = quad / QUADS, column = quad % QUADS * 4;
      const Part part = Part::merged<WARPS>(WARPS, OWN_TOTALS, column, [&](int warp) { return part_row(warp, row); });
      if (parts == 1) {
        part.store(output, tile, row, column);
      } else {
        *reinterpret_cast<float4*>(part_row(0, row) + column) = part.sums;
        if (column == 0) *reinterpret_cast<float2*>(part_row(0, row) + BLOCK_TOTALS) = part.totals;
      }
    }
#if __CUDA_ARCH__ >= 900
    if (parts == 1) return;
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#pragma unroll 1
    for (int quad = (threadIdx.x / 32 * parts + rank) * 32 + threadIdx.x % 32; quad < rows * QUADS; quad += parts * THREADS) {
      const int row = quad / QUADS, column = quad % QUADS * 4;
      const auto remote_row = [&](int other) { return static_cast<const f32*>(__cluster_map_shared_rank(part_row(0, row), other)); };
      Part::merged<SPLIT>(parts, BLOCK_TOTALS, column, remote_row).store(output, tile, row, column);
    }
    // Its shared memory must outlast the others' reads.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }
};

DEVICE void attend(const Heads& heads, const Strided<Element>& k, const Strided<Element>& v, Element* cache, int grain,
                   const Sequences& sequences, const Scoring& scoring, Output* output) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane_row = threadIdx.x % 32 / 4;
  allow_next_kernel();
  if (PACKED && !sequences.settled) await_previous_kernel();
  Walker walker{sequences, blockIdx.x / SPLIT, gridDim.x / SPLIT};
  const Tile tile = walker.next();
  const Share share(sequences, tile, grain);
  if (blockIdx.x == gridDim.x - 1 && warp == WARPS - 1) sequences.check();
  if (!tile.exists() || share.rank >= share.parts) {
    if (blockIdx.x == 0) await_previous_kernel();
    return;
  }

  if constexpr (!LOADS_EARLY) await_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < STAGES; step++) share.load(k, v, warp, step, step);
  if constexpr (LOADS_EARLY) await_previous_kernel();
  share.prepare(heads, cache);
  __syncthreads();

  u32 queries[SIZE_STEPS][4];
#pragma unroll
  for (int i = 0; i < SIZE_STEPS; i++) SharedTile<16>{shared_address(0)}.load<false, false>(queries[i], 0, 16 * i);
  Softmax softmax;
  Sums sums = {};
#pragma unroll 1
  for (int step = 0, stage = 0, block; (block = share.block(warp, step)) >= tile.first_block; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncwarp();
    Scores scores = {};
#pragma unroll
    for (int i = 0; i < SIZE_STEPS; i++) add_scores(scores, queries[i], held(KEY, warp, stage), 16 * i);
    if (!HAS_WHOLE_BLOCKS || block > tile.whole_to || block < tile.whole_from)
      score_block(scores, scoring, tile, block, lane_row / GROUP, (lane_row + 8) / GROUP);
    add_values(sums, softmax, scores, held(VALUE, warp, stage));
    __syncwarp();
    share.load(k, v, warp, step + STAGES, stage);
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

#pragma unroll
  for (int half = 0; half < ceil_div(TILE_ROWS * GROUP, 8); half++) {
    f32* const row = part_row(warp, lane_row + 8 * half);
    const f32 total = row_total(softmax.total[half]);
    if (lane_row + 8 * half >= share.rows) continue;
    if (lane_column() == 0) *reinterpret_cast<float2*>(row + OWN_TOTALS) = {softmax.top[half], total};
#pragma unroll
    for (int eight = 0; eight < SIZE / 8; eight++)
      *reinterpret_cast<float2*>(row + 8 * eight + lane_column()) = {sums[4 * eight + 2 * half], sums[4 * eight + 2 * half + 1]};
  }
  __syncthreads();
  share.finish(output);
}
