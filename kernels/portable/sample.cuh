// An id for each row of logits, as kimectl/ir/ops/sampling.py defines it.
// Needs Element, VOCABULARY, RUN, which divides it, and BLOCKS: those of a row, which are a cluster.
//
// Nothing is sorted. Each pass over the row takes a maximum and a sum of integers, so no result depends on the
// order of the work. The first finds the largest logit, which is all that a greedy row needs. Top-k's threshold
// is searched for two bits a pass. Top-p needs none: the best id is drawn, and while too much mass lies above
// it, so is the best of those above it.
#pragma once
#include "common/faults.cuh"
#include "common/overlap.cuh"
#include "common/ranks.cuh"
#include "common/vector.cuh"

constexpr int WARPS = THREADS / 32, COUNT_BITS = 21;

struct alignas(16) Tally {
  u64 best, sum;

  DEVICE void add(const Tally& other) { best = max(best, other.best), sum += other.sum; }
  DEVICE u32 rank() const { return best >> 32; }
  DEVICE u32 id() const { return ~u32(best); }
};

DEVICE u64 ranked(u32 rank, u32 id) { return u64(rank) << 32 | ~id; }

DEVICE Tally across_warp(Tally tally) {
  const u32 rank = __reduce_max_sync(~0u, tally.rank());
  Tally whole = {ranked(rank, __reduce_min_sync(~0u, tally.rank() == rank ? tally.id() : ~0u))};
#pragma unroll
  for (int shift = 0; shift < 64; shift += 24) whole.sum += u64(__reduce_add_sync(~0u, u32(tally.sum >> shift) & 0xFFFFFF)) << shift;
  return whole;
}

DEVICE void await_row() {
  if constexpr (BLOCKS > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
}

DEVICE void give(Tally* cell, u32 block, const Tally& tally) {
  if constexpr (BLOCKS > 1) {
    u32 address = __cvta_generic_to_shared(cell);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    asm volatile("st.shared::cluster.v2.u64 [%0], {%1, %2};" ::"r"(address), "l"(tally.best), "l"(tally.sum) : "memory");
  } else {
    *cell = tally;
  }
}

struct Row {
  const Element* logits;
  int passes = 0;

  // Every warp gives its part to every block. Passes use two sets of cells in turn, so one barrier is enough.
  DEVICE Tally join(Tally tally) {
    __shared__ Tally sets[2][BLOCKS * WARPS];
    Tally* const cells = sets[passes++ % 2];
    const u32 lane = threadIdx.x % 32;
    tally = across_warp(tally);
    if (lane < BLOCKS) give(cells + blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32, lane, tally);
    await_row();
    Tally whole = {};
#pragma unroll
    for (int cell = 0; cell < BLOCKS * WARPS; cell += 32)
      if (cell + lane < BLOCKS * WARPS) whole.add(cells[cell + lane]);
    return across_warp(whole);
  }

  // `count(tally, logit, id)` for each element, with DEPTH runs loaded at once.
  template <int DEPTH, class Count> DEVICE Tally pass(Count count) {
    constexpr u32 STEP = BLOCKS * THREADS * RUN;
    Tally tally = {};
#pragma unroll 1
    for (u32 start = (blockIdx.x % BLOCKS * THREADS + threadIdx.x) * RUN; start < VOCABULARY; start += DEPTH * STEP) {
      Vector<Element, RUN> runs[DEPTH];
#pragma unroll
      for (int run = 0; run < DEPTH; run++) runs[run].read(logits + min(start + run * STEP, u32(VOCABULARY - RUN)));
#pragma unroll
      for (int run = 0; run < DEPTH; run++)
        if (start + run * STEP < VOCABULARY)
#pragma unroll
          for (int i = 0; i < RUN; i++) count(tally, widen(runs[run][i]), start + run * STEP + i);
    }
    return join(tally);
  }

  // A rank that the k largest logits reach, and no others but their equals.
  DEVICE u32 threshold(u32 k) {
    u32 floor = 0;
#pragma unroll 1
    for (u32 step = 1u << 30; step; step >>= 2) {
      const u64 counts = pass<4>([=](Tally& tally, f32 logit, u32) {
        const u32 rank = rank_of(logit);
        tally.sum += u64(rank >= floor + step) | u64(rank >= floor + 2 * step) << COUNT_BITS | u64(rank >= floor + 3 * step) << 2 * COUNT_BITS;
      }).sum;
#pragma unroll
      for (int part = 0; part < 3; part++) {
        const u32 count = counts >> part * COUNT_BITS & (1 << COUNT_BITS) - 1;
        if (count >= k) floor += step;
        if (count == k) return floor;
      }
    }
    return floor;
  }
};

// The output function of SplitMix64.
DEVICE u64 mixed(u64 word) {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

// The large values, which win, come from the small fractions, which an f32 holds best.
DEVICE f32 noise(u64 key, u32 id) {
  const f32 fraction = __uint2float_rz(mixed(key + (id + 1) * 0x9E3779B97F4A7C15) >> 32 | 1) * 0x1p-32f;
  return -__logf(-log1pf(-fraction));
}

DEVICE u32 draw(Row& row, f32 top, f32 temperature, int top_k, f32 top_p, u64 key) {
  const f32 slope = op::LOG2_E / temperature;
  u32 floor = top_k > 0 && top_k < VOCABULARY ? row.threshold(top_k) : 0, id = 0;
  f64 limit = -1;
#pragma unroll 1
  while (true) {
    const Tally above = row.pass<2>([=](Tally& tally, f32 logit, u32 id) {
      if (rank_of(logit) < floor) return;
      const u64 mass = __float2ull_rn(op::power_of_two((logit - top) * slope) * 0x1p40f);
      tally.add({ranked(rank_of(fmaf(temperature, noise(key, id), logit)), id), mass});
    });
    if (f64(above.sum) < limit) return id;
    if (limit < 0) limit = f64(above.sum) * top_p;
    id = above.id();
    if (top_p == 1) return id;
    const f32 logit = widen(row.logits[id]);
    if (logit == top) return id;
    floor = rank_of(logit) + 1;
  }
}

DEVICE void sample(i64* ids, int rows, const Element* logits, const f32* temperatures, const i32* top_ks, const f32* top_ps,
                   const i64* seeds, Faults faults) {
  const int own = blockIdx.x / BLOCKS;
  allow_next_kernel();
  if constexpr (BLOCKS > 1) await_row();  // a block's cells exist once it has started
  await_previous_kernel();
  if (own >= rows) return;

  const f32 temperature = temperatures[own], top_p = top_ps[own];
  const int top_k = top_ks[own];
  Row row{logits + i64(own) * VOCABULARY};
  const Tally top = row.pass<8>([](Tally& tally, f32 logit, u32 id) {
    if (rank_of(logit) > tally.rank()) tally.best = ranked(rank_of(logit), id);
  });
  const f32 infinity = __uint_as_float(0x7F800000);
  const bool has_id = top.rank() > rank_of(-infinity) && top.rank() <= rank_of(infinity);
  const bool is_sound = temperature >= 0 && top_k >= 0 && top_p >= 0 && top_p <= 1;
  u32 id = has_id ? top.id() : 0;
  if (has_id && is_sound && temperature > 0 && top.rank() < rank_of(infinity))
    id = draw(row, widen(row.logits[id]), op::clamp(temperature, 1e-30f, 1e30f), top_k, top_p, mixed(seeds[own]));
  if (blockIdx.x % BLOCKS || threadIdx.x) return;
  ids[own] = id;
  if (!has_id || !is_sound) faults.report(has_id ? BAD_SAMPLING : BAD_LOGITS, own, 0);
}
