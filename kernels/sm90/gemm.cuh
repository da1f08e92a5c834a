// x times w transposed on Hopper's tensor cores, for one or two w, with the line's epilogue fused in.
//
// Warps. The first WARPGROUPS warpgroups are consumers: they multiply and write. They share each tile or,
// with PINGPONG, take tiles in turns, so that one's epilogue hides behind the other's main loop. One
// thread of the next warp is the producer, which loads through TMA.
//
// Shared memory (layout.cuh) is a ring of STAGES stages, each holding 64 of K for a tile of x and of w.
//
// Barriers. TMA's bytes complete a stage's `filled`, and the consumers' arrivals its `drained`. `delivered`
// counts the partial sums that a split's other blocks send. Named barriers order the turns.
//
// A PERSISTENT block loops over tiles. A cluster either shares loads by multicast (CLUSTER_M, CLUSTER_N)
// or divides K among its SPLIT blocks.
#pragma once
#include "sm90/loader.cuh"
#include "sm90/writer.cuh"

// A whole producer warpgroup can hand its registers to the consumers.
constexpr bool TRADES_REGISTERS = THREADS == 128 * (WARPGROUPS + 1);
constexpr int FIRST_NAMED_BARRIER = 1;  // __syncthreads has 0
constexpr int FLUSH_STEP = 4;           // by then the last tile's first stores have left the staging buffers

DEVICE void consume(Shared shared, const Schedule& schedule, int warp, const TensorMap& output_map,
                    const Result& result, const Epilogue& epilogue) {
  const int warpgroup = warp / 4, member = PINGPONG ? 0 : warpgroup;
  const Split split{u32(schedule.rank), u32(warp)};
  Staging staging{output_map, shared.staging(warp)};
  Cursor cursor;
  u32 index = schedule.first;
  const auto pass_turn = [&] {
    index += schedule.stride;
    cursor.skip(schedule.steps);
  };
  if (PINGPONG && warpgroup == 1) pass_turn();
  Tile tile = schedule.tile(min(index, schedule.end - 1));
  await_previous_kernel();

  while (index < schedule.end) {
    Writer writer(result, epilogue, split, tile, member);
    if (PINGPONG && index != schedule.first) named_wait<256>(FIRST_NAMED_BARRIER + warpgroup);
    index += schedule.stride;
    Sums sums;
    const auto during = [&](int step) {
      if (DEFERRED && step == min(FLUSH_STEP, schedule.steps - 1)) staging.flush();
    };
    sums.accumulate(shared, cursor, schedule.steps, member, during, [&] {
      if (PINGPONG && index < schedule.end) named_arrive<256>(FIRST_NAMED_BARRIER + 1 - warpgroup);
      if (PINGPONG) pass_turn();
      if (PERSISTENT) tile = schedule.tile(min(index, schedule.end - 1));
    });
    if constexpr (SPLIT > 1) {
      cluster_rendezvous();
      split.combine(shared, sums);
    } else if constexpr (STAGED && !PERSISTENT) {
      named_wait<32 * CONSUMER_WARPS>(FIRST_NAMED_BARRIER);  // staging overwrites the stages
    }
    writer.write(sums, staging);
    if (!PERSISTENT) break;
  }
  if constexpr (STAGED) staging.finish();
}

DEVICE void gemm(const Loader& loader, int steps, int band, const TensorMap& output_map, const Result& result,
                 const Epilogue& epilogue) {
  extern __shared__ __align__(1024) u8 memory[];
  const Shared shared{u32(__cvta_generic_to_shared(memory))};
  const Schedule schedule(result.rows, result.columns, steps, band);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform

  if (warp == CONSUMER_WARPS && elect()) {
    loader.prefetch_descriptors();
    if constexpr (STAGED) output_map.prefetch_descriptor();
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
      shared.filled(stage).initialise(1);
      shared.drained(stage).initialise(TEAM * MULTICAST);
    }
    if constexpr (SPLIT > 1) {
      shared.delivered().initialise(1);
      shared.delivered().arrive_expecting(Split::incoming_bytes(schedule.rank));
    }
    publish_barriers();
  }
  __syncthreads();
  if constexpr (MULTICAST > 1) cluster_rendezvous();
  allow_next_kernel();

  if (warp >= CONSUMER_WARPS) {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == CONSUMER_WARPS && elect()) loader.run(shared, schedule, result.rows);
    if constexpr (SPLIT > 1) {
      __syncwarp();
      cluster_rendezvous();
    }
  } else {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(shared, schedule, warp, output_map, result, epilogue);
  }
}
