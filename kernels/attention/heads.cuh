// The heads of q, k and v on their way into attention or the cache. With NORMED, those of q and k get an RMS
// norm, and with ROTATED they then turn. Each step is rounded. Needs Gain, Position and the constants of both.
#pragma once
#include "attention/pages.cuh"
#include "common/lookups.cuh"

enum Kind { QUERY, KEY, VALUE };
using Run = Vector<Element, 8>;

// HEAD_LANES neighbouring lanes share a head, and each has one run of it.
constexpr int HEADS_AT_ONCE = THREADS / HEAD_LANES;
DEVICE int run_column() { return threadIdx.x % HEAD_LANES * 8; }

struct Heads {
  Strided<Element> tensors[3];
  const Gain* gains[2];
  const Position* positions;

  // A whole warp calls it. It has no branch, so that heads of all kinds wait for memory together.
  DEVICE Run read(Kind kind, int batch, int head, int token) const {
    const Element* from = pick(tensors, kind).row(batch, head, token);
    const int column = run_column();
    const i64 position = ROTATED ? positions[token] : 0;
    const Run given = load_run<8, 8, true>(from, column, SIZE);
    Run changed = given;
    f32 values[8];
    if constexpr (NORMED) {
      const auto gain = load_run<8, 8, true>(pick(gains, kind), column, SIZE);
      f32 squares = 0;
#pragma unroll
      for (int i = 0; i < 8; i++) squares += column < SIZE ? widen(given[i]) * widen(given[i]) : 0;
#pragma unroll
      for (int distance = HEAD_LANES / 2; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
      const f32 scale = rsqrt(squares * f32(1.0 / SIZE) + f32(EPSILON));
#pragma unroll
      for (int i = 0; i < 8; i++) values[i] = widen(given[i]) * scale * widen(gain[i]);
      changed = narrow_run<Element>(values);
    }
    if constexpr (NORMED && ROTATED) {
      __shared__ __align__(16) Element normed[8 * THREADS];
      __syncwarp();
      changed.write(normed + 8 * threadIdx.x);
      __syncwarp();
      from = normed + 8 * threadIdx.x - column;
    }
    if constexpr (ROTATED) {
      const auto turned = rotate<f32, 8, 8, INTERLEAVED>(from, PAIR_TURNS, position, column, SIZE, ROTATION_SCALE);
#pragma unroll
      for (int i = 0; i < 8; i++) values[i] = turned[i];
      changed = narrow_run<Element>(values);
    }
    return kind == VALUE ? given : changed;
  }
};
