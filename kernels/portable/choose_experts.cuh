// Each token's TOP_K of EXPERTS, and their weights. Needs Real, Element and NORMALIZE. A warp takes a token.
#pragma once
#include "common/overlap.cuh"
#include "common/ranks.cuh"

DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE u64 warp_max(u64 value) {
  const u32 high = warp_max(u32(value >> 32));
  return u64(high) << 32 | warp_max(value >> 32 == high ? u32(value) : 0);
}

// Either result may be null.
template <class Weight> DEVICE void choose_experts(i32* chosen, Weight* weights, int tokens, const Element* all_scores) {
  constexpr int HELD = ceil_div(EXPERTS, 32);
  using Rank = decltype(rank_of(Real()));
  allow_next_kernel();
  const int lane = threadIdx.x % 32;
  const i64 token = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  const Element* const scores = all_scores + token * EXPERTS;
  await_previous_kernel();
  if (token >= tokens) return;

  Real held[HELD];
  Rank ranks[HELD];  // 0 for an expert that is taken, or past the last
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    held[i] = widen(scores[min(32 * i + lane, EXPERTS - 1)]);
    ranks[i] = 32 * i + lane < EXPERTS ? rank_of(held[i]) : 0;
  }
  u32 own = 0;  // lane i keeps choice i
#pragma unroll 1
  for (int choice = 0; choice < TOP_K; choice++) {
    Rank best = 0;
    u32 expert = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (ranks[i] > best) best = ranks[i], expert = 32 * i + lane;
    const Rank highest = warp_max(best);
    expert = __reduce_min_sync(~0u, best == highest ? expert : ~0u);
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (32 * i + lane == expert) ranks[i] = 0;
    if (lane == choice) own = expert;
  }
  const Real score = widen(scores[own]), top = __shfl_sync(~0u, score, 0), power = op::exp(score - top);
  Real total = NORMALIZE && lane < TOP_K ? power : 0;
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (!NORMALIZE && 32 * i + lane < EXPERTS) total += op::exp(held[i] - top);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
  if (lane >= TOP_K) return;
  if (chosen) chosen[token * TOP_K + lane] = own;
  if (weights) weights[token * TOP_K + lane] = op::div(power, total);
}
