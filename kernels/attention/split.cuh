// Attention for a few queries of each sequence, as in decoding, on any GPU's tensor cores.
//
// A tile's 16 rows are TILE_ROWS queries of GROUP heads that share their keys, so each key is read once. The
// schedule counts those GROUP heads as one. Every warp has the whole tile, and takes blocks of keys in turn, from
// the last to the first, through a ring of its own. A long sequence is shared by up to SPLIT thread blocks of a
// cluster. How many take part depends only on its length. Each sends its sums to the inboxes of the blocks that
// own those outputs, which merge them in a fixed order.
//
// With APPENDS the launch also writes the new keys and values, both to the cache and straight into the rings,
// whose first filling must reach them all. The older ones are then loaded while the previous kernel runs.
#pragma once
#include "attention/heads.cuh"
#include "attention/warps.cuh"
#include "sm90/cluster.cuh"

constexpr int WARPS = THREADS / 32, RING_BYTES = STAGES * 2 * BLOCK_BYTES, QUERY_BYTES = PANELS * 16 * ROW_BYTES;
// A warp leaves each row's sums in its ring, and after them its maximum and its total.
constexpr int PART_PITCH = SIZE + 8, QUADS = SIZE / 4;
constexpr int BARRIER_OFFSET = QUERY_BYTES + WARPS * RING_BYTES, INBOX_OFFSET = BARRIER_OFFSET + 32;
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
  float4 sums, totals;  // of the second, x is the maximum and y the total

  // Of the first `count` that `part(i)` gives.
  template <int MOST, class Each> DEVICE static Part merged(int count, Each part) {
    Part parts[MOST], whole = {{}, {Softmax::LOWEST}};
#pragma unroll
    for (int i = 0; i < MOST; i++) parts[i] = i < count ? part(i) : whole;
#pragma unroll
    for (const Part& part : parts) whole.totals.x = fmaxf(whole.totals.x, part.totals.x);
#pragma unroll
    for (const auto& [sums, totals] : parts) {
      const f32 share = op::power_of_two((totals.x - whole.totals.x) * Softmax::AFTER);
      whole.totals.y = fmaf(totals.y, share, whole.totals.y);
      whole.sums = {fmaf(sums.x, share, whole.sums.x), fmaf(sums.y, share, whole.sums.y), fmaf(sums.z, share, whole.sums.z),
                    fmaf(sums.w, share, whole.sums.w)};
    }
    return whole;
  }

  DEVICE void store(Output* output, const Tile& tile, int quad) const {
    const int row = quad / QUADS, column = quad % QUADS * 4;
    const f32 factor = totals.y == 0 ? 0 : op::reciprocal(totals.y);
    const f32 values[] = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    narrow_run<Output>(values).write(output + (tile.output_row(tile.query + row / GROUP) * GROUP + row % GROUP) * SIZE + column);
  }
};

// The first entries of one row of the page table, a lane each. They are read together with the ends, on the guess
// that each sequence before this tile has one tile too.
struct Guess {
  int sequence, entry = 0;

  DEVICE explicit Guess(const Sequences& sequences) : sequence(blockIdx.x / (SPLIT * HEADS)) {
    if (const int lane = threadIdx.x % 32; PAGE && sequence < sequences.places && lane < sequences.pages.width)
      entry = sequences.pages.entry(sequence, lane * PAGE);
  }
};

// One thread block's work on a tile.
struct Share {
  const Sequences& sequences;
  Guess guess;
  Tile tile;
  int rank, parts;
  int rows;       // of the tile's 16
  int from, to;   // the keys that its queries see
  int first_new;  // of those, where the cache ends

  // A thread block takes part only if each warp gets `grain` blocks of keys.
  DEVICE Share(const Sequences& sequences, Guess guess, const Tile& tile, int grain)
      : sequences(sequences), guess(guess), tile(tile), rank(blockIdx.x % SPLIT) {
    const int queries = min(TILE_ROWS, tile.queries - tile.query);
    parts = SPLIT == 1 ? 1 : min(ceil_div((tile.last_block - tile.first_block) / TILE_KEYS + 1, WARPS * grain), SPLIT);
    rows = queries * GROUP, from = tile.lowest(tile.query), to = max(tile.highest(tile.query + queries - 1) + 1, from);
    first_new = APPENDS ? min(max(tile.keys - tile.queries, from), to) : to;
  }

  DEVICE int block(int warp, int step) const { return tile.last_block - ((step * parts + rank) * WARPS + warp) * TILE_KEYS; }

  // Of a key that the sequence has, or -1. A whole warp calls it.
  DEVICE int page(u32 key) const {
    const int guessed = __shfl_sync(~0u, guess.entry, key / max(PAGE, 1));
    const bool is_held = tile.sequence == guess.sequence && key < 32 * PAGE;
    return sequences.pages.checked(is_held ? guessed : sequences.pages.entry(tile.sequence, key), sequences.faults);
  }

  // The slots of the tile's first and last queries, which lie in at most two pages.
  DEVICE void find_slots(Slot (&slots)[2]) const {
    const int first = tile.keys - tile.queries + tile.query;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 token = first + i * (rows / GROUP - 1);
      // One tile writes for all the heads that share a key. The schedule reports a length that is too short.
      slots[i] = {APPENDS && tile.keys >= tile.queries && tile.head % (HEADS / KV_HEADS) == 0 ? page(token) : -1, token};
    }
  }

  DEVICE void load(const Strided<Element>& k, const Strided<Element>& v, int warp, int step, int stage) const {
    if (const int start = block(warp, step); start >= tile.first_block) {
      const int batch = PAGE && from < to ? max(page(start), 0) : 0;
      const auto is_old = [&](int key) { return !APPENDS || start + key < first_new || start + key >= to; };
      held(KEY, warp, stage).copy<32>(key_row(k, tile, batch, start), k.row_stride, from - start, to - start, is_old);
      held(VALUE, warp, stage).copy<32>(key_row(v, tile, batch, start), v.row_stride, from - start, to - start, is_old);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // The tile's queries, and then each new key and its value.
  DEVICE void prepare(const Heads& heads, Element* cache, const Slot (&slots)[2]) const {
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
      const int page = u32(key) / max(PAGE, 1) == slots[0].token / max(PAGE, 1) ? slots[0].page : slots[1].page;
      if (page >= 0 && key >= slots[0].token && key <= slots[1].token)
        run.write(cache + Slot{page, u32(key)}.index(kind == VALUE) + tile.kv_head() * SIZE + column);
    }
  }

  DEVICE bool is_shared() const { return SPLIT > 1 && parts > 1; }
  DEVICE static Barrier delivered() { return {shared_address(BARRIER_OFFSET)}; }
  DEVICE int owned_quads() const { return (rows * QUADS + parts - 1 - rank) / parts; }

  DEVICE void open_inbox() const {
    if (threadIdx.x == 0) delivered().initialise(1), delivered().arrive_expecting(owned_quads() * parts * sizeof(Part)), publish_barriers();
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  DEVICE void finish(Output* output) const {
    if (is_shared()) TIMELINE_WAIT(asm volatile("barrier.cluster.wait;" ::: "memory"));
#pragma unroll 1
    for (u32 quad = threadIdx.x; quad < rows * QUADS; quad += THREADS) {
      const Part part = Part::merged<WARPS>(WARPS, [&](int warp) {
        const auto row = reinterpret_cast<const float4*>(part_row(warp, quad / QUADS));
        return Part{row[quad % QUADS], {row[QUADS].x, row[QUADS].y}};
      });
      if (!is_shared()) {
        part.store(output, tile, quad);
        continue;
      }
      u32 halves[2][4];
      memcpy(halves, &part, sizeof(Part));
      const u32 owner = quad % parts, cell = shared_address(INBOX_OFFSET + (quad - owner + rank) * sizeof(Part));
      send(owner, cell, delivered(), halves[0]), send(owner, cell + 16, delivered(), halves[1]);
    }
    if (!is_shared()) return;
#pragma unroll 1
    for (int owned = threadIdx.x; owned < owned_quads(); owned += THREADS) {
      delivered().wait_for_cluster(0);
      const Part* const cells = reinterpret_cast<const Part*>(memory + INBOX_OFFSET) + owned * parts;
      Part::merged<SPLIT>(parts, [&](int sender) { return cells[sender]; }).store(output, tile, owned * parts + rank);
    }
  }
};

// When the next launch may start to load its weights. Memory is idle from the previous kernel's last load until this
// one ends, and only loads that are asked for about then can fill that gap.
enum Trigger { AT_ONCE, AFTER_FIRST_KEYS, AFTER_WAITING };

DEVICE void attend(const Heads& heads, const Strided<Element>& k, const Strided<Element>& v, Element* cache, int grain, int trigger,
                   const Sequences& sequences, const Scoring& scoring, Output* output) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane_row = threadIdx.x % 32 / 4;
  if (trigger == AT_ONCE) allow_next_kernel();
  if (PACKED && !sequences.settled) await_previous_kernel();
  Walker walker{sequences, blockIdx.x / SPLIT, gridDim.x / SPLIT};
  walker.request_ends();
  const Guess guess(sequences);
  const Tile tile = walker.next();
  const Share share(sequences, guess, tile, grain);
  if (!tile.exists() || share.rank >= share.parts) {
    if (blockIdx.x == gridDim.x - 1 && warp == 0) sequences.check();  // a block that never has a tile, if PACKED
    if (blockIdx.x == 0) await_previous_kernel();
    return;
  }

  if constexpr (!LOADS_EARLY) await_previous_kernel();
  TIMELINE_PHASE("first loads");
#pragma unroll 1
  for (int step = 0; step < STAGES; step++) share.load(k, v, warp, step, step);
  if (share.is_shared()) share.open_inbox();
  Slot slots[2];
  share.find_slots(slots);
  if (LOADS_EARLY && trigger == AFTER_FIRST_KEYS && warp == 0) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    allow_next_kernel();
  }
  if constexpr (LOADS_EARLY) await_previous_kernel();
  allow_next_kernel();
  TIMELINE_PHASE("first fill");
  share.prepare(heads, cache, slots);
  TIMELINE_WAIT(__syncthreads());
  TIMELINE_PHASE("main loop");

  u32 queries[SIZE_STEPS][4];
#pragma unroll
  for (int i = 0; i < SIZE_STEPS; i++) SharedTile<16>{shared_address(0)}.load<false, false>(queries[i], 0, 16 * i);
  Softmax softmax;
  Sums sums = {};
#pragma unroll 1
  for (int step = 0, stage = 0, block; (block = share.block(warp, step)) >= tile.first_block; step++) {
    TIMELINE_WAIT(asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory"));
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

  TIMELINE_PHASE("epilogue");
#pragma unroll
  for (int half = 0; half < ceil_div(TILE_ROWS * GROUP, 8); half++) {
    f32* const row = part_row(warp, lane_row + 8 * half);
    const f32 total = row_total(softmax.total[half]);
    if (lane_row + 8 * half >= share.rows) continue;
    if (lane_column() == 0) *reinterpret_cast<float2*>(row + SIZE) = {softmax.top[half], total};
#pragma unroll
    for (int eight = 0; eight < SIZE / 8; eight++)
      *reinterpret_cast<float2*>(row + 8 * eight + lane_column()) = {sums[4 * eight + 2 * half], sums[4 * eight + 2 * half + 1]};
  }
  TIMELINE_WAIT(__syncthreads());
  share.finish(output);
}
