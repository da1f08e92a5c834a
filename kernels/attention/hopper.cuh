// Attention on Hopper's tensor cores. Needs `wgmma_scores` and `wgmma_values`.
//
// Warps. The first WARPGROUPS warpgroups are consumers, each with 64 of a tile's queries. The next warp is the
// producer: it finds the block's tiles, describes each in shared memory, and loads through TMA.
//
// Steps. A consumer sees one stream of key blocks, which runs on from tile to tile. In each step it starts the
// scores of one block and the weighted values of the block before, and while the second product runs it
// finds the maxima. So a tile's last product and its stores hide behind the next tile's first scores. The
// warpgroups start their products in turn, so that one's exponentials hide behind another's products.
//
// Shared memory has a ring of QUERY_STAGES tiles of q, and rings of STAGES blocks of k and of v. TMA's bytes
// complete a stage's `filled`, and the consumer warps' arrivals its `drained`. A tile's description comes
// with its q, and one that does not exist ends the stream.
#pragma once
#include "attention/fragments.cuh"
#include "sm90/cluster.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr bool TURNS = WARPGROUPS > 1;
constexpr int TURN_BARRIERS = 1, CLEARING_BARRIERS = TURN_BARRIERS + WARPGROUPS;  // __syncthreads has 0
// A description is read until its tile is stored, by when the next tile's q may have been drained too.
constexpr int DESCRIPTIONS = 8;
static_assert(DESCRIPTIONS >= QUERY_STAGES + 2 && TILE_ROWS == 64 * WARPGROUPS);

constexpr int K_OFFSET = QUERY_STAGES * Q_BYTES, V_OFFSET = K_OFFSET + STAGES * BLOCK_BYTES;
constexpr int DESCRIPTION_OFFSET = V_OFFSET + STAGES * BLOCK_BYTES, BARRIER_OFFSET = DESCRIPTION_OFFSET + DESCRIPTIONS * sizeof(Tile);
constexpr int BARRIER_PAIRS = QUERY_STAGES + 2 * STAGES;
static_assert(BLOCK_BYTES % 1024 == 0 && BARRIER_OFFSET + 16 * BARRIER_PAIRS <= SHARED_BYTES);

extern __shared__ __align__(1024) u8 memory[];
DEVICE u32 shared_address(int offset) { return __cvta_generic_to_shared(memory) + offset; }
DEVICE Tile& description(u32 number) { return reinterpret_cast<Tile*>(memory + DESCRIPTION_OFFSET)[number % DESCRIPTIONS]; }

// The stage of a ring that its `number`th load uses.
template <int COUNT, int ROWS, int OFFSET, int FIRST_PAIR> struct Stage {
  static constexpr int PANEL_BYTES = ROWS * ROW_BYTES, BYTES = PANELS * PANEL_BYTES;
  u32 index, parity;

  DEVICE explicit Stage(u32 number) : index(number % COUNT), parity(number / COUNT % 2) {}
  DEVICE int offset() const { return OFFSET + index * BYTES; }
  DEVICE Barrier filled() const { return {shared_address(BARRIER_OFFSET + 16 * (FIRST_PAIR + index))}; }
  DEVICE Barrier drained() const { return {filled().address + 8}; }
  DEVICE void await_data() const { filled().wait(parity); }
  DEVICE void await_room() const { drained().wait(parity ^ 1); }
  DEVICE void release(bool wanted = true) const {
    if (wanted && threadIdx.x % 32 == 0) drained().arrive();
  }

  // Rows of 64 or 128 bytes, under the swizzle of that width. Addresses and strides are in units of 16 bytes.
  DEVICE u64 descriptor(int row = 0) const {
    constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : 2, GROUP_STRIDE = 8 * ROW_BYTES / 16;
    const u32 address = shared_address(OFFSET) % (1 << 18) / 16 + index * (BYTES / 16) + row * (ROW_BYTES / 16);
    return SWIZZLE << 62 | GROUP_STRIDE << 32 | (address + (PANEL_BYTES / 16 << 16));
  }
  DEVICE static constexpr int along(int step) { return (step * 16 / PANEL * PANEL_BYTES + step * 32 % ROW_BYTES) / 16; }
};
using QStage = Stage<QUERY_STAGES, TILE_ROWS, 0, 0>;
using KStage = Stage<STAGES, TILE_KEYS, K_OFFSET, QUERY_STAGES>;
using VStage = Stage<STAGES, TILE_KEYS, V_OFFSET, QUERY_STAGES + STAGES>;

// Over [batch, row, head, column]. What lies outside the tensor reads as zeros.
struct alignas(64) TensorMap {
  u8 opaque[128];

  DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // One box, which lands `offset` rows into the stage.
  template <class To> DEVICE void load(To stage, int batch, int row, int head, int offset = 0) const {
    if (offset == 0) stage.filled().arrive_expecting(To::BYTES);
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                   ::"r"(shared_address(stage.offset() + panel * To::PANEL_BYTES + offset * ROW_BYTES)), "l"(this),
                   "r"(panel * PANEL), "r"(row), "r"(head), "r"(batch), "r"(stage.filled().address) : "memory");
  }
};

// A block of keys is a part of one page, or several whole pages.
constexpr int BOX_KEYS = PAGE && PAGE < TILE_KEYS ? PAGE : TILE_KEYS;
static_assert(PAGE % BOX_KEYS == 0 && TILE_KEYS % BOX_KEYS == 0 && BOX_KEYS % 8 == 0);

DEVICE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Sequences& sequences) {
  Walker walker{sequences, blockIdx.x, gridDim.x};
  u32 step = 0, number = 0;
  TIMELINE_ROLE("producer");
  for (Tile tile = walker.first();; tile = walker.next(), number++) {
    TIMELINE_PHASE("main loop");
    // An empty k has no memory behind its map's one row.
    const int key_start = tile.keys ? tile.key_start : -TILE_KEYS;
    const auto load = [&](const TensorMap& map, auto stage, int block) {
      int batches[TILE_KEYS / BOX_KEYS];
#pragma unroll
      for (int box = 0; box < TILE_KEYS / BOX_KEYS; box++) batches[box] = PAGE ? sequences.page(tile, block + box * BOX_KEYS) : tile.batch;
      const int row = PAGE ? u32(block) % max(PAGE, 1) : key_start + block;
      stage.await_room();
      if (elect())
#pragma unroll
        for (int box = 0; box < TILE_KEYS / BOX_KEYS; box++) map.load(stage, batches[box], row, tile.kv_head(), box * BOX_KEYS);
    };
    const auto load_q = [&] {
      const QStage stage(number);
      stage.await_room();
      if (elect()) {
        description(number) = tile;
        if (tile.exists()) q.load(stage, tile.batch, tile.query_start + tile.query, tile.head);
        else stage.filled().arrive();
      }
    };
    // A single stage of q is free only after the last tile's last scores, and k need not wait for that.
    if (QUERY_STAGES > 1 || !tile.exists()) load_q();
    if (!tile.exists()) break;
#pragma unroll 1
    for (int block = tile.last_block; block >= tile.first_block; block -= TILE_KEYS, step++) {
      load(k, KStage(step), block);
      if (QUERY_STAGES == 1 && block == tile.last_block) load_q();
      load(v, VStage(step), block);
    }
  }
  walker.finish();
}

template <int PENDING> DEVICE void await_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that the wait is what defines a product's registers, and could use them before it.
template <int COUNT> DEVICE void settle(f32 (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(values[i])::"memory");
}

// The shuffle shows the compiler that all lanes have one value.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

struct Consumer {
  const Scoring& scoring;
  Output* output;
  int warpgroup;
  u32 step = 0, number = 0;  // of the block whose scores come next, and of its tile
  int block, first_block, whole_from, whole_to;
  bool summed = false;  // some block of this tile is in `sums`
  Softmax softmax;
  Weights weights;
  Sums sums;

  DEVICE bool open_tile() {
    QStage(number).await_data();
    const Tile& tile = description(number);
    block = uniform(tile.last_block), first_block = LEFT < 0 ? 0 : uniform(tile.first_block);
    whole_from = LEFT < 0 ? 0 : uniform(tile.whole_from), whole_to = uniform(tile.whole_to);
    return block >= 0;
  }

  DEVICE void pass_turn() const { named_arrive<256>(TURN_BARRIERS + (warpgroup + 1 == WARPGROUPS ? 0 : warpgroup + 1)); }

  DEVICE void start_scores(Scores& scores) const {
    const u64 q = QStage(number).descriptor(64 * warpgroup), k = KStage(step).descriptor();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < SIZE_STEPS; i++) wgmma_scores(scores, q + QStage::along(i), k + KStage::along(i), i > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  DEVICE void start_values() {
    const u64 v = VStage(step - 1).descriptor();
    VStage(step - 1).await_data();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < KEY_STEPS; i++) wgmma_values(sums, weights[i], v + i * ROW_BYTES, i > 0 || summed);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  DEVICE void finish_values() {
    // This returns at once. Its branch keeps the assembler from moving the next wait ahead of the maxima.
    VStage(step - 1).await_data();
    await_wgmma<0>();
    settle(sums);
    VStage(step - 1).release();
  }

  // `masked` is false where no mask hides any of the block's keys.
  DEVICE void clear_values(bool masked) const {
    // Past the end of a dense sequence, TMA has given zeros.
    if (masked || ((PACKED || LEFT >= 0) && (block > whole_to || block < whole_from))) {
      const Tile& tile = description(number);
      if (!masked && !uniform(block < tile.lowest(0) || (PACKED && block + TILE_KEYS > tile.keys))) return;
      VStage(step).await_data();
      clear_hidden(reinterpret_cast<uint4*>(memory + VStage(step).offset()), scoring, tile, block);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      named_wait<128>(CLEARING_BARRIERS + warpgroup);
    }
  }

  // FOLLOWS is false for the stream's first block, and OPENS true for each tile's first.
  template <bool FOLLOWS, bool OPENS> DEVICE void take_step() {
    Scores scores;
    KStage(step).await_data();
    if constexpr (!FOLLOWS) TIMELINE_PHASE("main loop");
    if constexpr (TURNS) named_wait<256>(TURN_BARRIERS + warpgroup);
    start_scores(scores);
    if constexpr (FOLLOWS) start_values();
    if constexpr (TURNS) pass_turn();
    const bool masked = MASKED && !(PLAIN_SCORES && scoring.shows_all<TILE_KEYS>(description(number), block));
    await_wgmma<FOLLOWS>();
    settle(scores);
    KStage(step).release();
    QStage(number).release(block == first_block);

    const Softmax before = softmax;
    if constexpr (OPENS) softmax = {};
    if (!PLAIN_SCORES || masked || block > whole_to || block < whole_from) score_block(scores, scoring, description(number), block);
    softmax.raise_maxima(scores);
    // Waiting only after the exponentials is slower: the rounding and the rescaling could not run among them.
    if constexpr (FOLLOWS) settle(softmax.top), finish_values();
    softmax.exponentiate(scores);
    round_weights(weights, scores);
    if constexpr (!OPENS) softmax.rescale(sums);
    clear_values(masked);  // its fence would wait for the stores
    if constexpr (OPENS && FOLLOWS) TIMELINE_SPAN("epilogue", store_rows(output, description(number - 1), sums, before.total));
    summed = !OPENS;
    step++, block -= TILE_KEYS;
  }

  DEVICE void run() {
    TIMELINE_ROLE("consumer");
    TIMELINE_PHASE("first fill");
    if (!open_tile()) return;
    await_previous_kernel();
    if (TURNS && warpgroup == WARPGROUPS - 1) pass_turn();
    take_step<false, true>();
    while (true) {
#pragma unroll 1
      while (block >= first_block) take_step<true, false>();
      number++;
      if (!open_tile()) break;
      take_step<true, true>();
    }
    start_values();
    await_wgmma<0>();
    settle(sums);
    TIMELINE_PHASE("epilogue");
    store_rows(output, description(number - 1), sums, softmax.total);
  }
};

DEVICE void attend(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Sequences& sequences,
                   const Scoring& scoring, Output* output) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp == CONSUMER_WARPS && elect()) q.prefetch_descriptor(), k.prefetch_descriptor(), v.prefetch_descriptor();
  if (warp < 2 && elect()) {
#pragma unroll
    for (int pair = 0; pair < BARRIER_PAIRS; pair++)
      Barrier{shared_address(BARRIER_OFFSET + 16 * pair + 8 * warp)}.initialise(warp ? CONSUMER_WARPS : 1);
    publish_barriers();
  }
  TIMELINE_WAIT(__syncthreads());
  allow_next_kernel();
  // A whole producer warpgroup can hand its registers to the consumers.
  if (warp >= CONSUMER_WARPS) {
    if constexpr (PRODUCER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == CONSUMER_WARPS) produce(q, k, v, sequences);
  } else {
    if constexpr (PRODUCER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    Consumer{scoring, output, warp / 4}.run();
  }
}
