// x times w transposed on any GPU from sm_80, for one or two w, with the line's epilogue fused in.
//
// A core (mma.cuh, dmma.cuh or fma.cuh) is included first. It loads and multiplies a warp's fragments for each
// of a step's SLICES. Every warp both copies and multiplies. A block's SPLIT teams take the steps in turn, so
// that a small tile can have large fragments, which are read from shared memory fewer times. Within a team a
// sum's terms are added in rising K by one lane, so only SPLIT changes a bit of it.
//
// A team's shared memory (panel.cuh) is a ring of STAGES stages, of which all but one are being filled. The writer
// then reuses it. The one barrier of a step follows the load of its last slice: it frees that stage and publishes
// the next, whose first slice loads while the last is multiplied.
#pragma once
#include "portable/gemm/matrix.cuh"
#include "portable/gemm/scales.cuh"
#include "portable/gemm/writer.cuh"

static_assert(STAGES >= 2 && SLICES > PARTS && SLICES % 2 == 0);
// FP8 tensor cores keep fewer bits of a running sum than f32 has, so each step starts from zero.
constexpr bool ADDS_OUTSIDE = SAME<XElement, fp8_e4m3> || SAME<XElement, fp8_e5m2>;

struct Fragments {
  XFragment x[DOWN];
  WFragment w[PRODUCTS][ACROSS];

  DEVICE void load(Stage stage, int slice) {
    load_fragments(x, stage.x(), slice);
#pragma unroll
    for (int product = 0; product < PRODUCTS; product++) load_fragments(w[product], stage.w(product), slice);
  }

  DEVICE void add_to(Sums& sums) const {
#pragma unroll
    for (int column = 0; column < PRODUCTS * ACROSS; column++)
#pragma unroll
      for (int turn = 0; turn < DOWN; turn++) {
        // Going down and up in turns, each multiplication has an operand of the one before.
        const int i = column % 2 ? DOWN - 1 - turn : turn, product = column / ACROSS, j = column % ACROSS;
        multiply(sums[product][i][j], x[i], w[product][j]);
      }
  }
};

template <class Scales> DEVICE void add_step(Sums& sums, const Sums& step, const Scales& scales) {
#pragma unroll
  for (int column = 0; column < PRODUCTS * ACROSS; column++)
#pragma unroll
    for (int i = 0; i < 4 * DOWN; i++) {
      Sum& sum = sums[column / ACROSS][i / 4][column % ACROSS][i % 4];
      sum = fmaf(step[column / ACROSS][i / 4][column % ACROSS][i % 4], scales.factor(i / 2), sum);
    }
}

template <class Reader, class Panel> DEVICE void copy_step(Reader& reader, Panel panel) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) reader.copy(panel, part);
  reader.advance(SPLIT);
}

template <class X, class W, class Scales, class Schedule>
DEVICE void gemm(const X& x, const W (&w)[PRODUCTS], int whole_depth, const Scales& scales, const Schedule& schedule,
                 const Result& result, const Epilogue& epilogue) {
  const auto stage = [](u32 index) { return Stage{index * STAGE_BYTES}; };
  const Tile tile = schedule.tile(result.columns);
  if (tile.rows <= 0) return;
  const int depth = tile.is_zero ? 0 : whole_depth, steps = ceil_div(depth, SPLIT * DEPTH);
  auto x_reader = x.reader(tile.matrix, tile.row, tile.rows, depth);
  typename W::Reader w_readers[PRODUCTS];
#pragma unroll
  for (int product = 0; product < PRODUCTS; product++)
    w_readers[product] = w[product].reader(tile.matrix, tile.column, result.columns - tile.column, depth);
  const auto advance = [&](int count) {
    x_reader.advance(count);
#pragma unroll
    for (int product = 0; product < PRODUCTS; product++) w_readers[product].advance(count);
  };
  advance(team());

  const auto copy_w = [&](u32 index) {
#pragma unroll
    for (int product = 0; product < PRODUCTS; product++) copy_step(w_readers[product], stage(index).w(product));
  };
  if constexpr (W_EARLY) {
#pragma unroll 1
    for (u32 index = 0; index < STAGES - 1; index++) copy_w(index);
  }
  await_previous_kernel();
  // Any sooner, and a third launch would take the few free places, two to a multiprocessor.
  allow_next_kernel();
#pragma unroll 1
  for (u32 index = 0; index < STAGES - 1; index++) {
    if constexpr (!W_EARLY) copy_w(index);
    copy_step(x_reader, stage(index).x());
    cutlass::arch::cp_async_fence();
  }
  auto scale_reader = scales.reader(tile, result.columns, steps);
  cutlass::arch::cp_async_wait<STAGES - 2>();
  synchronise_team();

  Sums sums = {};
  Fragments fragments[2];
  u32 reading = 0, filling = STAGES - 1;
  fragments[0].load(stage(reading), 0);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    scale_reader.advance();
    Sums step_sums = {};
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      if (slice == SLICES - 1) {
        cutlass::arch::cp_async_fence();
        advance(SPLIT);
        filling = reading;
        reading = reading == STAGES - 1 ? 0 : reading + 1;
        cutlass::arch::cp_async_wait<STAGES - 2>();
        synchronise_team();
      }
      fragments[(slice + 1) % 2].load(stage(reading), (slice + 1) % SLICES);
      if (slice < PARTS) {
        x_reader.copy(stage(filling).x(), slice);
#pragma unroll
        for (int product = 0; product < PRODUCTS; product++) w_readers[product].copy(stage(filling).w(product), slice);
      }
      fragments[slice % 2].add_to(ADDS_OUTSIDE ? step_sums : sums);
    }
    if constexpr (ADDS_OUTSIDE) add_step(sums, step_sums, scale_reader);
  }
  cutlass::arch::cp_async_wait<0>();
  __syncthreads();

  Sum* staging = reinterpret_cast<Sum*>(memory);
  stage_sums(staging, sums);
  __syncthreads();
  write_tile(staging, tile, result, epilogue);
}

// Products of one x that have their own w, result and part of the epilogue. Each takes a run of the blocks.
template <class X, class W, int COUNT, class Scales, class Schedule, class Parts>
DEVICE void sibling_gemms(const X& x, const W (&w)[COUNT], int depth, const Scales& scales, Schedule schedule,
                          const Result (&results)[COUNT], Parts epilogue) {
  u32 start = 0;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if (blockIdx.x >= start) epilogue.part = i, schedule.skipped = start;
    start += ceil_div(schedule.rows, TILE_M) * ceil_div(results[i].columns, TILE_N);
  }
  const W own[] = {pick(w, epilogue.part)};
  gemm(x, own, depth, scales, schedule, pick(results, epilogue.part), epilogue);
}
