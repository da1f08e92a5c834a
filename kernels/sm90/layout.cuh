// The sizes that follow from a product kernel's constants, and its shared memory.
#pragma once
#include "sm90/cluster.cuh"

constexpr int ROW_BYTES = 128, ROW_DEPTH = ROW_BYTES / sizeof(Element);  // of K, in one swizzled row
constexpr int MULTICAST = CLUSTER_M * CLUSTER_N, CLUSTER = MULTICAST * SPLIT;
// Blocks that need the same rows each load a part, for all of them.
constexpr int X_ROWS = TILE_M / CLUSTER_N, W_ROWS = TILE_N / CLUSTER_M;

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr int TEAM = PINGPONG ? 1 : WARPGROUPS;  // the warpgroups that share a tile
// wgmma multiplies a slab of 64 rows by WIDTH rows. SWAPPED takes the slabs from w, so that tokens come in
// steps of 8; otherwise they come from x, and both products' w make one operand.
constexpr int TALL = SWAPPED ? TILE_N : TILE_M, WIDE = SWAPPED ? TILE_M : TILE_N;
constexpr int STACK = TALL / 64 / TEAM;  // a warpgroup's slabs in one product
constexpr int SLABS = SWAPPED ? PRODUCTS * STACK : STACK, WIDTH = SWAPPED ? WIDE : PRODUCTS * WIDE;
constexpr int THREAD_OUTPUTS = STACK * WIDE / 2;
// A warp's outputs are stored, and shared out among a split's blocks, in pieces of 16 by PIECE.
constexpr int PIECE_OUTPUTS = PIECE / 2, PIECES = THREAD_OUTPUTS / PIECE_OUTPUTS;
constexpr int PIECE_SUM_BYTES = PRODUCTS * 16 * PIECE * sizeof(Sum);
constexpr int INBOX_BYTES = ceil_div(CONSUMER_WARPS * PIECES, SPLIT) * (SPLIT - 1) * PIECE_SUM_BYTES;
constexpr bool INBOX_APART = INBOX_OFFSET > 0;
constexpr int BARRIER_BYTES = 512;

static_assert(STACK * TEAM * 64 == TALL && WIDE % PIECE == 0 && STAGE_BYTES >= X_BYTES + PRODUCTS * W_BYTES);
static_assert(X_BYTES / CLUSTER_N % 1024 == 0 && STAGE_BYTES % 1024 == 0, "the swizzle's period");
static_assert(MULTICAST <= 4 && (CLUSTER_M == 1 || CLUSTER_N == 1), "a cluster shares one operand");
static_assert((SPLIT == 1 || (MULTICAST == 1 && !PERSISTENT)) && (PERSISTENT || !PINGPONG));
static_assert(STAGES >= 2, "a stage is released only once the next one is in use");
static_assert(STAGING_OFFSET % 1024 == 0 && STAGING_OFFSET >= (PERSISTENT || FETCHED ? STAGES * STAGE_BYTES : 0));
static_assert(INBOX_APART ? INBOX_OFFSET + INBOX_BYTES <= BARRIER_OFFSET : INBOX_BYTES <= STAGING_OFFSET);
static_assert(BARRIER_OFFSET >= STAGING_OFFSET + CONSUMER_WARPS * WARP_STAGING_BYTES);
static_assert(BARRIER_OFFSET >= STAGES * STAGE_BYTES && SHARED_BYTES >= BARRIER_OFFSET + BARRIER_BYTES);
static_assert(BARRIER_BYTES >= 16 * STAGES + 8 + 8 * CONSUMER_WARPS);

// A block with one tile reuses its drained stages as a large inbox and, unless FETCHED, the staging buffers.
struct Shared {
  u32 base;

  DEVICE u32 x(int stage) const { return base + stage * STAGE_BYTES; }
  DEVICE u32 w(int stage) const { return x(stage) + X_BYTES; }
  DEVICE u32 inbox() const { return base + INBOX_OFFSET; }
  DEVICE u32 staging(int warp) const { return base + STAGING_OFFSET + warp * WARP_STAGING_BYTES; }
  DEVICE Barrier filled(int stage) const { return {base + BARRIER_OFFSET + 16 * stage}; }
  DEVICE Barrier drained(int stage) const { return {base + BARRIER_OFFSET + 16 * stage + 8}; }
  DEVICE Barrier delivered() const { return {base + BARRIER_OFFSET + 16 * STAGES}; }
  DEVICE Barrier fetched(int warp) const { return {delivered().address + 8 + 8 * warp}; }
  DEVICE u32 table() const { return base + BARRIER_OFFSET + BARRIER_BYTES; }  // a schedule's own
};

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / STAGES & 1;
    stage = (stage + steps) % STAGES;
  }
};
