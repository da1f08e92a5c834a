// Sorting the tokens' choices by expert, and equals by token. Needs EXPERTS, TOP_K, Element, COLUMNS and RUN.
//
// Blocks do not wait for each other. Each has a share of the choices, and counts all of them for itself: that
// gives where each expert's rows start, and how many of those come before its share.
#pragma once
#include "common/overlap.cuh"
#include "common/vector.cuh"

// Any of the three results may be null, and x with the last.
DEVICE void sort_by_expert(i32* ends, i32* places, Element* sorted, int tokens, const i32* chosen, const Element* x) {
  __shared__ int totals[EXPERTS], next[EXPERTS], targets[32];
  allow_next_kernel();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) totals[expert] = next[expert] = 0;
  const int lane = threadIdx.x % 32, choices = tokens * TOP_K, share = ceil_div(choices, gridDim.x);
  const int first = min(i64(blockIdx.x) * share, i64(choices)), stop = first + min(share, choices - first);
  __syncthreads();
  await_previous_kernel();
  if (blockIdx.x && first == stop) return;

  constexpr int DEPTH = 8;
  for (u32 start = threadIdx.x; start < choices; start += DEPTH * THREADS) {
    int experts[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) experts[i] = chosen[min(start + i * THREADS, u32(choices - 1))];
#pragma unroll
    for (int i = 0; i < DEPTH; i++)
      if (const u32 choice = start + i * THREADS; choice < choices) atomicAdd((choice < first ? next : totals) + experts[i], 1);
  }
  __syncthreads();
  if (threadIdx.x < 32)
    for (int expert = lane, before = 0; expert - lane < EXPERTS; expert += 32) {
      const int later = expert < EXPERTS ? totals[expert] : 0, earlier = expert < EXPERTS ? next[expert] : 0;
      const int end = before + warp_scan(earlier + later, lane, [](int a, int b) { return a + b; });
      before = __shfl_sync(~0u, end, 31);
      if (expert < EXPERTS) next[expert] = end - later;
      if (expert < EXPERTS && ends && blockIdx.x == 0) ends[expert] = end;
    }

  for (u32 start = first; start < stop; start += 32) {
    const int count = min(32, int(stop - start));
    __syncthreads();
    if (threadIdx.x < count) {
      const int expert = chosen[start + lane];
      const u32 lanes = ~0u >> (32 - count), equals = __match_any_sync(lanes, expert);
      const int place = next[expert] + __popc(equals & (1u << lane) - 1);
      __syncwarp(lanes);
      if (equals >> lane == 1) next[expert] = place + 1;
      targets[lane] = place;
      if (places) places[start + lane] = place;
    }
    __syncthreads();
    constexpr u32 RUNS = COLUMNS / RUN, COPIES = 4;
    const u64 runs = sorted ? u64(count) * RUNS : 0;
    for (u64 at = threadIdx.x; at < runs; at += COPIES * THREADS) {
      Vector<Element, RUN> held[COPIES];
#pragma unroll
      for (int i = 0; i < COPIES; i++)
        if (const u64 run = at + i * THREADS; run < runs) held[i].read(x + u64((start + u32(run / RUNS)) / TOP_K) * COLUMNS + run % RUNS * RUN);
#pragma unroll
      for (int i = 0; i < COPIES; i++)
        if (const u64 run = at + i * THREADS; run < runs) held[i].write(sorted + i64(targets[run / RUNS]) * COLUMNS + run % RUNS * RUN);
    }
  }
}
