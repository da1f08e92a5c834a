// The norm of a product's rows, in that product's launch. Needs CENTRED, EPSILON and the formula Affine.
//
// A cluster's tiles cover whole rows, so the same warp of each of its blocks holds a part of the same rows.
// Those warps send each other their parts' means and squares, and the rows never leave the registers.
#pragma once
#include "sm90/writer.cuh"

static_assert(!SWAPPED && SPLIT == 1 && PRODUCTS == 1 && STAGED);

struct Normalising : Destination {
  Affine affine;
  mutable u32 tiles = 0;  // that this warp has written
};

// A warp's barrier, and a cell of 16 bytes for each pair of its rows from each block. Tiles use two in turn: no
// block can be two tiles ahead of another, since it needs that one's cells for the tile between.
struct Mailbox {
  Barrier filled;
  u32 cells;

  DEVICE static constexpr int bytes() { return STACK * 8 * CLUSTER_N * 16; }
  DEVICE Mailbox(Shared shared, int number)
      : filled{shared.table() + 8 * number}, cells(shared.table() + 16 * CONSUMER_WARPS + number * bytes()) {}
  DEVICE u32 cell(int slab, int sender) const { return cells + ((slab * CLUSTER_N + sender) * 8 + threadIdx.x % 32 / 4) * 16; }
};

DEVICE void initialise_mailboxes(const Normalising&, Shared shared, int warp) {
#pragma unroll
  for (int first = 0; CLUSTER_N > 1 && first < 2 * CONSUMER_WARPS; first += 4) Mailbox(shared, first + warp).filled.initialise(1);
}

// In place of a Staging for the product's own epilogue: the rounded values go back into the sums.
template <class Inner> struct Keeping {
  Inner& staging;
  Sums& sums;

  DEVICE void await_fetch() { staging.await_fetch(); }
  DEVICE auto take(int unit) const { return staging.take(unit); }
  DEVICE void put(const Tile&, int unit, const Unit& values) {
#pragma unroll
    for (int i = 0; i < 4 * RUN; i++) sums.at(0, unit * 4 * RUN + i) = widen(values[i]);
  }
};

// And for the norm's, which has nothing to fetch.
template <class Inner> struct Storing {
  Inner& staging;

  DEVICE void await_fetch() {}
  DEVICE Vector<Fetched, 4 * RUN> take(int) const { return {}; }
  DEVICE void put(const Tile& origin, int unit, const Unit& values) { staging.put(origin, unit, values); }
};

// The same tiles, as the norm writes them.
template <class Schedule> struct Again : Schedule {};
template <class Schedule> struct FormulaFor<Again<Schedule>> { using Type = Affine; };

// Visits this thread's values of one of its rows, with their places in it.
template <class Visit> DEVICE void each_of_row(Sums& sums, int slab, int half, Visit visit) {
#pragma unroll
  for (int i = 0; i < WIDE / 4; i++) visit(sums.slabs[slab][i / 2 * 4 + half * 2 + i % 2], i);
}

// Over the part of the row that this block has.
template <class Term> DEVICE f32 part_sum(Sums& sums, int slab, int half, Term term) {
  f32 chains[4] = {};
  each_of_row(sums, slab, half, [&](f32 value, int i) { chains[i % 4] = term(value, chains[i % 4]); });
  f32 sum = (chains[0] + chains[1]) + (chains[2] + chains[3]);
  sum += __shfl_xor_sync(~0u, sum, 1);
  return sum + __shfl_xor_sync(~0u, sum, 2);
}

template <class Schedule, class Inner>
DEVICE void write_tile(const Normalising& destination, Writer<Schedule>& writer, Sums& sums, Inner& staging, Shared shared, int warp) {
  const Again<Schedule> again{writer.schedule};
  Writer<Again<Schedule>> normalised(destination.result, destination.affine, again, writer.split, writer.origin);
  Keeping<Inner> keeping{staging, sums};
  writer.write(sums, keeping);

  // Each row's mean, and its squares about that mean, so that a large mean costs no accuracy.
  f32 means[STACK][2], squares[STACK][2];
#pragma unroll
  for (int row = 0; row < 2 * STACK; row++) {
    const int slab = row / 2, half = row % 2;
    const f32 mean = CENTRED ? part_sum(sums, slab, half, [](f32 x, f32 sum) { return sum + x; }) * (1.0f / TILE_N) : 0;
    means[slab][half] = mean;
    squares[slab][half] = part_sum(sums, slab, half, [&](f32 x, f32 sum) { return fmaf(x - mean, x - mean, sum); });
  }
  if constexpr (CLUSTER_N > 1) {
    const Mailbox mailbox(shared, destination.tiles % 2 * CONSUMER_WARPS + warp);
    if (threadIdx.x % 32 == 0) mailbox.filled.arrive_expecting(Mailbox::bytes());
#pragma unroll
    for (int slab = 0; slab < STACK; slab++) {
      const u32 words[] = {__float_as_uint(means[slab][0]), __float_as_uint(means[slab][1]),
                           __float_as_uint(squares[slab][0]), __float_as_uint(squares[slab][1])};
      if (threadIdx.x % 4 < CLUSTER_N) send(threadIdx.x % 4, mailbox.cell(slab, cluster_rank()), mailbox.filled, words);
    }
    mailbox.filled.wait_for_cluster(destination.tiles++ / 2 % 2);
#pragma unroll
    for (int slab = 0; slab < STACK; slab++) {
      Vector<f32, 4> parts[CLUSTER_N];
#pragma unroll
      for (int sender = 0; sender < CLUSTER_N; sender++) parts[sender] = load_shared<f32, 4>(mailbox.cell(slab, sender));
#pragma unroll
      for (int half = 0; half < 2; half++) {
        f32 mean = 0, total = 0;
#pragma unroll
        for (const auto& part : parts) mean += part[half] * (1.0f / CLUSTER_N);
#pragma unroll
        for (const auto& part : parts) total += part[2 + half] + TILE_N * (part[half] - mean) * (part[half] - mean);
        means[slab][half] = mean, squares[slab][half] = total;
      }
    }
  }
#pragma unroll
  for (int row = 0; row < 2 * STACK; row++) {
    const f32 mean = means[row / 2][row % 2];
    const f32 scale = rsqrtf(squares[row / 2][row % 2] * (1.0f / (TILE_N * CLUSTER_N)) + f32(EPSILON));
    each_of_row(sums, row / 2, row % 2, [&](f32& value, int) { value = (value - mean) * scale; });
  }
  Storing<Inner> storing{staging};
  normalised.write(sums, storing);
}
