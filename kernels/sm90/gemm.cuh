// x times w transposed on Hopper's tensor cores, for one or two w, with the line's epilogue fused in.
// Its parameters are the operands (matrices.cuh, im2col.cuh, dgrad.cuh), the schedule (grid.cuh, groups.cuh)
// and the main loop (mainloop.cuh, promoted.cuh, gathered.cuh, decode.cuh). siblings.cuh gives it several outputs,
// norm.cuh normalises its rows, and sections.cuh sets a convolution's groups side by side.
//
// Warps. The first WARPGROUPS warpgroups are consumers: they multiply and write. They share each tile or,
// with PINGPONG, take tiles in turns, so that one's epilogue hides behind the other's main loop. One
// thread of each of the next two warps is a producer, which loads through TMA.
//
// Shared memory (layout.cuh) is a ring of STAGES stages, each holding one step of K for a tile of x and of w.
//
// Barriers. TMA's bytes complete a stage's `filled`, and the consumers' arrivals its `drained`. `delivered`
// counts the partial sums that a split's other blocks send, and a warp's `fetched` the bytes of its residual.
// Named barriers order the turns.
//
// A PERSISTENT block loops over tiles. A cluster either shares loads by multicast (CLUSTER_M, CLUSTER_N)
// or divides K among its SPLIT blocks.
#pragma once
#include "sm90/grid.cuh"
#include "sm90/loader.cuh"
#include "sm90/matrices.cuh"
#include "sm90/writer.cuh"

// A whole producer warpgroup can hand its registers to the consumers.
constexpr bool TRADES_REGISTERS = THREADS == 128 * (WARPGROUPS + 1);
constexpr int PRODUCER_REGISTERS = WARPGROUPS == 3 ? 32 : 40, CONSUMER_REGISTERS = WARPGROUPS == 3 ? 160 : 232;
constexpr int FIRST_NAMED_BARRIER = 1;  // __syncthreads has 0
constexpr int QUIET_STEP = 4;           // by then the last tile's first stores have left the staging buffers

// It calls `approach(tile)` with its first tile, before it waits for the previous kernel.
template <class Schedule, class Multiply, class Destinations, class Approach>
DEVICE void consume(Shared shared, const Schedule& schedule, Share share, const Multiply& multiply, int warp,
                    const Destinations& destinations, const Epilogue& epilogues, Approach approach) {
  const int warpgroup = warp / 4, member = PINGPONG ? 0 : warpgroup;
  const Split split{u32(cluster_rank()), u32(warp)};
  Staging<Schedule, Destinations> staging{destinations, schedule, shared.staging(warp), shared.fetched(warp)};
  Cursor cursor;
  u32 index = share.first;
  const auto tile_at_index = [&] { return schedule.tile(min(index, schedule.end - 1)); };
  const auto pass_turn = [&] {
    cursor.skip(tile_at_index().steps);
    index += share.stride;
  };
  if (PINGPONG && warpgroup == 1) pass_turn();
  Tile next = tile_at_index();
  TIMELINE_ROLE("consumer");
  approach(next);
  __syncwarp();
  if constexpr (SPLIT > 1) cluster_wait();
  await_previous_kernel();

  while (index < schedule.end) {
    const Tile tile = next, origin = warp_part(tile, member, warp);
    const Destination& destination = destinations.of(tile.group);
    const Epilogue& epilogue = destinations.epilogue_of(epilogues, tile.group);
    Writer<Schedule> writer(destination.result, epilogue, schedule, split, origin);
    const bool first = !PERSISTENT || index == share.first, fetches_now = first || PINGPONG || tile.steps < 3;
    if (FETCHED && fetches_now) staging.fetch(origin, split);
    if (PINGPONG && !first) named_wait<256>(FIRST_NAMED_BARRIER + warpgroup);
    index += share.stride;
    Sums sums;
    const auto during = [&](int step) {
      if (DEFERRED && step == min(QUIET_STEP, tile.steps - 1)) staging.flush();
      if (FETCHED && !fetches_now && step == min(QUIET_STEP, tile.steps / 4)) staging.fetch(origin, split);
    };
    multiply(sums, shared, cursor, tile, member, during, [&] {
      if (PINGPONG && index < schedule.end) named_arrive<256>(FIRST_NAMED_BARRIER + 1 - warpgroup);
      if (PINGPONG) staging.paced = destination.pace && index < schedule.end;
      if (PINGPONG) pass_turn();
      if (PERSISTENT) next = tile_at_index();
    });
    if constexpr (MAY_IDLE) sums.trim(origin);
    if constexpr (SPLIT > 1) {
      TIMELINE_PHASE("split sums");
      split.combine(shared, sums);
    }
    if constexpr (STAGED && !PERSISTENT && !FETCHED && (SPLIT == 1 || INBOX_APART))
      named_wait<32 * CONSUMER_WARPS>(FIRST_NAMED_BARRIER);  // staging overwrites the stages
    TIMELINE_SPAN("epilogue", write_tile(destinations, writer, sums, staging, shared, warp));
    if (PERSISTENT && index < schedule.end) TIMELINE_PHASE("next tile");
    else TIMELINE_PHASE("last stores");
    if (!PERSISTENT) break;
  }
  if constexpr (STAGED) staging.finish();
}

// One thread initialises a barrier in about 12 cycles, and the lanes of a warp only in turns. So four warps share them.
template <class Destinations> DEVICE void initialise_barriers(const Destinations& destinations, Shared shared, int warp) {
#pragma unroll
  for (int first = 0; first < STAGES; first += 4)
    if (const int stage = first + warp; first + 4 <= STAGES || stage < STAGES)
      shared.filled(stage).initialise(PRODUCERS), shared.drained(stage).initialise(TEAM * MULTICAST);
#pragma unroll
  for (int first = 0; first < FETCHED * CONSUMER_WARPS; first += 4) shared.fetched(first + warp).initialise(1);
  if (SPLIT > 1 && warp == 3) {
    shared.delivered().initialise(1);
    shared.delivered().arrive_expecting(Split::incoming_bytes(cluster_rank()));
  }
  initialise_mailboxes(destinations, shared, warp);
  publish_barriers();
}

// A block that starts late can hide nothing before its first loads, and each instruction there takes about six cycles.
template <class Loader, class Schedule, class Multiply, class Destinations>
DEVICE void gemm(const Loader& loader, Schedule schedule, const Multiply& multiply, const Destinations& destinations,
                 const Epilogue& epilogue) {
  extern __shared__ __align__(1024) u8 memory[];
  const Shared shared{u32(__cvta_generic_to_shared(memory))};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform
  const bool loads_x = warp == CONSUMER_WARPS, loads_w = warp == CONSUMER_WARPS + 1;
  const Share share(loader.overlap.scouts);
  if constexpr (!Schedule::TABULATED) {
    if (blockIdx.x < loader.overlap.scouts) {
      TIMELINE_ROLE("scout");
      TIMELINE_PHASE("prefetch");
      if (elect()) loader.scout(schedule, share, warp);
      return;
    }
    if constexpr (Schedule::trimmed())
      if (share.first >= schedule.end) return;
  }
  Tile first = {};  // of the producers
  if (warp >= CONSUMER_WARPS) {
    if (loads_x && elect()) loader.x.prefetch_descriptors();
    if (loads_w && elect()) loader.w.prefetch_descriptors();
    if constexpr (CLUSTER > 1) cluster_arrive();
    if constexpr (!Schedule::TABULATED) first = schedule.tile(share.first);
  } else {
    if (warp < 4 && elect()) initialise_barriers(destinations, shared, warp);
    if constexpr (CLUSTER > 1) __syncwarp(), cluster_arrive();
  }
  TIMELINE_WAIT(__syncthreads());
  if constexpr (MULTICAST > 1) cluster_wait();
  if (loader.overlap.trigger == AT_ONCE) allow_next_kernel();
  if constexpr (Schedule::TABULATED) {
    schedule.tabulate(shared);
    if (share.first >= schedule.end) return;
    first = schedule.tile(share.first);
  }

  if (warp >= CONSUMER_WARPS) {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (loads_x && elect()) loader.load_x(shared, schedule, share, first);
    if (loads_w && elect()) loader.load_w(shared, schedule, share, first);
    if constexpr (SPLIT > 1) __syncwarp(), Split::pass();
  } else {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(shared, schedule, share, multiply, warp, destinations, epilogue, [&](const Tile& tile) {
      if constexpr (!Schedule::TABULATED)
        if (warp == 0 && elect()) loader.approach_x(tile, schedule.column_tiles);
      if (STAGED && warp == 1 && elect()) destinations.prefetch_descriptors();
    });
  }
}
