// A few rows of x times w transposed, for one w, a gated pair or several siblings, after an optional norm.
//
// Memory bounds it, so its job is to keep memory busy between launches. It is small enough to share a
// multiprocessor with its neighbours, loads w while they run, and has little left to do once x exists. It brings
// more into L2 only once the launch before has ended, which would otherwise be delayed by as much.
//
// Tiles. A tile is TILE_N rows of w with all of K, so blocks never exchange sums. The warps take its chunks of
// STEPS * 64 columns in turn. Each warp has a ring of STAGES chunks, and refills it through TMA by itself.
//
// Shared memory has the rings, then all of x, which every block normalises for itself, and then the warps' sums
// for BATCH tiles. One thread finishes each output of a batch.
//
// The weights are a parameter, which loads a chunk and adds it to its Sums: gemv_plain.cuh or gemv_lossless.cuh.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"
#include "portable/across_row.cuh"
#include "sm90/shared.cuh"
#include "sm90/tma.cuh"

constexpr int WARPS = THREADS / 32, CHUNK = 64 * STEPS, CHUNKS = ceil_div(DEPTH, CHUNK);
constexpr int X_PITCH = 2 * CHUNKS * CHUNK + 16;  // neighbouring rows start in other banks
constexpr int TILE_OUTPUTS = TILE_M * TILE_N, OUTPUTS = BATCH * TILE_OUTPUTS;
constexpr int X_OFFSET = WARPS * STAGES * CHUNK_BYTES, SUMS_OFFSET = X_OFFSET + TILE_M * X_PITCH;
constexpr int BARRIER_OFFSET = SUMS_OFFSET + WARPS * PRODUCTS * OUTPUTS * sizeof(f32);
static_assert(TILE_M <= 8 && TILE_N % 8 == 0 && OUTPUTS <= THREADS && ROW_THREADS * TILE_M == THREADS);
static_assert(BARRIER_OFFSET + 8 * WARPS * STAGES <= SHARED_BYTES);

extern __shared__ __align__(1024) u8 memory[];
DEVICE u32 shared_address(int offset) { return __cvta_generic_to_shared(memory) + offset; }

struct Place { int sibling, column; };

struct Work {
  Result results[SIBLINGS];
  int tiles;

  DEVICE Place place(int tile) const {
    int sibling = 0;
#pragma unroll
    for (int i = 0; i + 1 < SIBLINGS; i++)
      if (const int own = ceil_div(results[i].columns, TILE_N); sibling == i && tile >= own) sibling++, tile -= own;
    return {sibling, tile * TILE_N};
  }
};

struct Stage {
  u32 index;

  DEVICE u32 data() const { return shared_address(index * CHUNK_BYTES); }
  DEVICE Barrier filled() const { return {shared_address(BARRIER_OFFSET + 8 * index)}; }
};

// A warp's chunks, in the order in which it multiplies them.
struct Feed {
  const Work& work;
  int warp, tile, chunk, left;

  DEVICE Feed(const Work& work, int warp)
      : work(work), warp(warp), tile(blockIdx.x), chunk(warp),
        left(ceil_div(work.tiles - tile, gridDim.x) * ((CHUNKS + WARPS - 1 - warp) / WARPS)) {}

  template <class Weights> DEVICE void fill(const Weights& weights, Stage stage) {
    const Place at = work.place(tile);
    if (elect()) weights.load(at, chunk, stage);
    left--, chunk += WARPS;
    if (chunk >= CHUNKS) chunk = warp, tile += gridDim.x;
  }
};

constexpr int X_RUNS = ceil_div(CHUNKS * CHUNK, 8 * ROW_THREADS);
constexpr bool X_RAGGED = DEPTH != X_RUNS * 8 * ROW_THREADS;

DEVICE int x_row() { return threadIdx.x / ROW_THREADS; }
DEVICE int x_column(int run) { return (run * ROW_THREADS + threadIdx.x % ROW_THREADS) * 8; }

DEVICE void hold_run(int run, const Vector<Element, 8>& values) {
  if (X_RAGGED && x_column(run) >= CHUNKS * CHUNK) return;
  const Vector<Element, 8> kept = !X_RAGGED || x_column(run) < DEPTH ? values : Vector<Element, 8>{};
  kept.write(reinterpret_cast<Element*>(memory + X_OFFSET + x_row() * X_PITCH) + x_column(run));
}

// An x has `hold(rows, meanwhile)`. It waits for the previous kernel, and calls `meanwhile` behind its first loads.
struct Stored {
  const Element* data;
  int pitch;

  template <class Meanwhile> DEVICE void hold(int rows, Meanwhile meanwhile) const {
    const Element* const row = data + i64(max(min(x_row(), rows - 1), 0)) * pitch;
    await_previous_kernel();
#pragma unroll
    for (int first = 0; first < X_RUNS; first += 8) {
      Vector<Element, 8> runs[8];
#pragma unroll
      for (int run = first; run < min(first + 8, X_RUNS); run++) runs[run - first] = load_run<8, 8, X_RAGGED>(row, x_column(run), DEPTH);
      if (first == 0) meanwhile();
#pragma unroll
      for (int run = first; run < min(first + 8, X_RUNS); run++) hold_run(run, runs[run - first]);
    }
  }
};

// `affine` reads only weights.
template <bool CENTRED, class Prologue, class Affine> struct Normalised {
  Prologue prologue;
  Affine affine;
  f32 epsilon;

  template <class Meanwhile> DEVICE void hold(int rows, Meanwhile meanwhile) const {
    typename Affine::template Operands<8> vectors[X_RUNS];
    typename Prologue::template Operands<8> inputs[X_RUNS] = {};
#pragma unroll
    for (int run = 0; run < X_RUNS; run++) vectors[run] = affine.template load<8, X_RAGGED>(0, x_column(run), DEPTH);
    await_previous_kernel();
#pragma unroll
    for (int run = 0; run < X_RUNS; run++)
      if (x_row() < rows) inputs[run] = prologue.template load<8, X_RAGGED>(x_row(), x_column(run), DEPTH);
    meanwhile();
    const auto total = [&](auto term) {
      f32 sums[2] = {};
#pragma unroll
      for (int i = 0; i < 8 * X_RUNS; i++)
        if (!X_RAGGED || x_column(i / 8) < DEPTH) sums[i % 2] += term(Prologue::apply(inputs[i / 8], i % 8));
      return sums[0] + sums[1];
    };
    const f32 mean = CENTRED ? op::div(row_sum<0>(total([](f32 x) { return x; })), f32(DEPTH)) : 0;
    const f32 scale = rsqrt(row_sum<1>(total([&](f32 x) { return (x - mean) * (x - mean); })) * f32(1.0 / DEPTH) + epsilon);
#pragma unroll
    for (int run = 0; run < X_RUNS; run++) {
      f32 values[8];
#pragma unroll
      for (int i = 0; i < 8; i++) values[i] = Affine::apply(vectors[run], i, (Prologue::apply(inputs[run], i) - mean) * scale);
      hold_run(run, narrow_run<Element>(values));
    }
  }
};

DEVICE void multiply(f32 (&sums)[4], const u32 (&left)[4], const u32* right) {
#define MULTIPLY(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"      \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (SAME<Element, f16>) MULTIPLY("f16");
  else MULTIPLY("bf16");
#undef MULTIPLY
}

// Where a warp leaves its part of one of a batch's outputs.
DEVICE f32* sum_cell(int warp, int product, int output) {
  return reinterpret_cast<f32*>(memory + SUMS_OFFSET) + (warp * PRODUCTS + product) * OUTPUTS + output;
}

DEVICE f32 whole_sum(int product) {
  f32 sum = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) sum += *sum_cell(warp, product, threadIdx.x);
  return sum;
}

// Of this launch's w or a later one's. All the grid's warps share it.
struct Range {
  const u8* start;
  int pieces;

  DEVICE void prefetch(int warp) const {
    if (pieces > 0 && elect()) {
#pragma unroll 1
      for (int piece = warp * gridDim.x + blockIdx.x; piece < pieces; piece += WARPS * gridDim.x)
        prefetch_bytes(start + piece * PIECE_BYTES, PIECE_BYTES);
    }
    __syncwarp();
  }
};

// The next launch may start once a warp has at most `lead` chunks left to load. It prefetches `first_range` behind its
// loads of x, and `last_range` after its last chunk.
template <class Weights, class X, class Formulas>
DEVICE void gemv(const Work& work, const Weights& weights, const X& x, const Formulas& formulas, int lead, Range first_range,
                 Range last_range) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Feed feed(work, warp);
  if (elect()) {
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) Stage{u32(warp * STAGES + stage)}.filled().initialise(1);
    fence_for_tma();
  }
  __syncwarp();
  const auto refill = [&](u32 stage) {
    if (feed.left > 0) feed.fill(weights, {warp * STAGES + stage});
    if (warp == 0 && feed.left <= lead) allow_next_kernel(), lead = -1;
  };
  TIMELINE_PHASE("first loads");
#pragma unroll 1
  for (int stage = 0; stage < STAGES; stage++) refill(stage);
  TIMELINE_PHASE("load x");

  // This thread's output of the batch that starts at a tile.
  const int rows = work.results[0].rows, row = threadIdx.x % TILE_OUTPUTS / TILE_N;
  Formulas epilogue = formulas;
  typename Formulas::template Operands<1> operands;
  Result result;
  int column;
  const auto open_batch = [&](int first) {
    const int tile = first + threadIdx.x / TILE_OUTPUTS * gridDim.x;
    const Place at = work.place(tile);
    result = pick(work.results, at.sibling);
    column = threadIdx.x < OUTPUTS && tile < work.tiles && row < rows ? at.column + threadIdx.x % TILE_N : result.columns;
    if constexpr (SIBLINGS > 1) epilogue.part = at.sibling;
    if (column < result.columns) operands = epilogue.template load<1, false>(row, column, result.columns);
  };
  x.hold(rows, [&] { open_batch(blockIdx.x), first_range.prefetch(warp); });

  u32 stage = 0, parity = 0;
  for (int tile = blockIdx.x;;) {
    TIMELINE_WAIT(__syncthreads());
    if (tile == blockIdx.x && tile < work.tiles && warp < CHUNKS) Stage{u32(warp * STAGES)}.filled().mark_first_fill(0);
    else TIMELINE_PHASE("main loop");
#pragma unroll 1
    for (int member = 0; member < BATCH && tile < work.tiles; member++, tile += gridDim.x) {
      typename Weights::Sums sums;
#pragma unroll 1
      for (int chunk = warp; chunk < CHUNKS; chunk += WARPS) {
        const Stage full{warp * STAGES + stage};
        full.filled().wait(parity);
        weights.add(sums, work, tile, chunk, full);
        __syncwarp();
        refill(stage);
        if (++stage == STAGES) stage = 0, parity ^= 1;
      }
      sums.leave(warp, member);
    }
    if (tile >= work.tiles) last_range.prefetch(warp);
    TIMELINE_WAIT(__syncthreads());
    TIMELINE_PHASE("epilogue");
    if (column < result.columns) {
      const Real value[] = {epilogue.apply(operands, 0, whole_sum(0), whole_sum(PRODUCTS - 1))};
      result.store(row, column, narrow_run<Output>(value));
    }
    if (tile >= work.tiles) return;
    open_batch(tile);
  }
}
