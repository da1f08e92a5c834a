// Storing outputs through shared memory and TMA. Each warp has its own buffers, so none waits for another.
//
// All blocks end their tiles at about the same time, and L2 takes microseconds to absorb that burst. So
// the last DEFERRED units, which would have to wait for a free buffer, stay in registers until the next
// tile's main loop is under way.
//
// With FETCHED, TMA first fills the buffers with an operand of the output's shape, such as a residual. Each
// unit of it is then replaced by the output.
#pragma once
#include "common/result.cuh"
#include "sm90/split.cuh"
#include "sm90/tma.cuh"

constexpr int PIECE_UNITS = UNITS / PIECES;
constexpr int PIECE_ROWS = SWAPPED ? PIECE : 16, PIECE_BYTES = 16 * PIECE * sizeof(Output);
constexpr int PIECE_ROW_BYTES = PIECE_BYTES / PIECE_ROWS;
// Pieces leave in bursts, each behind one fence. The buffers are a ring of bursts, or hold a warp's WHOLE part.
constexpr int BURST = SPLIT > 1 || !STAGED ? 1 : 2048 / PIECE_BYTES, BURST_UNITS = BURST * PIECE_UNITS;
constexpr bool WHOLE = (FETCHED || !PERSISTENT) && WARP_STAGING_BYTES >= PIECES * PIECE_BYTES;
static_assert(DEFERRED % PIECE_UNITS == 0 && (!DEFERRED || (STAGED && PERSISTENT && !FETCHED)));
static_assert(!FETCHED || (STAGED && sizeof(Output) == 2 && WHOLE));

using Unit = Vector<Output, 4 * RUN>;

DEVICE Vector<Output, RUN> run_of(const Unit& unit, int run) {
  constexpr int BYTES = RUN * sizeof(Output);
  Vector<Output, RUN> part;
#pragma unroll
  for (int i = 0; i < ceil_div(BYTES, 4); i++) part.words[i] = unit.words[run * BYTES / 4 + i] >> run * BYTES % 4 * 8;
  return part;
}

struct Destination {
  Result result;
  const TensorMap *map, *fetched_map;  // if STAGED, and if FETCHED
  int pace;                            // nanoseconds between bursts, lest they hold up the next tile's loads
  bool evict;                          // the output is too large to be found in L2 later

  // As in siblings.cuh, where a tile's group chooses among several.
  DEVICE const Destination& of(int) const { return *this; }
  DEVICE const Epilogue& epilogue_of(const Epilogue& epilogue, int) const { return epilogue; }
  DEVICE void prefetch_descriptors() const {
    map->prefetch_descriptor();
    if constexpr (FETCHED) fetched_map->prefetch_descriptor();
  }
};

template <class Schedule, class Destinations> struct Staging {
  const Destinations& destinations;
  const Schedule& schedule;
  u32 base;
  Barrier fetched;
  u32 offset = 0, parity = 0;
  bool holding = false, paced = false;
  // Without initial values, ptxas 13.0 takes the present tile's origin for the held one.
  Tile held_origin = {};
  Unit held[DEFERRED ? DEFERRED : 1] = {};

  DEVICE u32 buffer(int unit) const {
    return base + (WHOLE ? unit / PIECE_UNITS * PIECE_BYTES : offset + unit / PIECE_UNITS % BURST * PIECE_BYTES);
  }
  DEVICE static u32 swizzled(u32 byte) { return byte ^ byte / 128 % (PIECE_ROW_BYTES / 16) * 16; }

  // The row of 16 bytes that this lane names to ldmatrix and stmatrix.
  DEVICE u32 matrix_row(int unit) const {
    const int within = unit % PIECE_UNITS, lane = threadIdx.x % 32;
    return buffer(unit) + swizzled(SWAPPED ? (within * 8 + lane % 8) * PIECE_ROW_BYTES + lane / 8 % 2 * 16
                                           : lane % 16 * PIECE_ROW_BYTES + within * 32 + lane / 16 * 16);
  }

  // `origin` is that of the warp's part of the tile.
  DEVICE void fetch(const Tile& origin, Split split) const {
    const Destination& destination = destinations.of(origin.group);
    __syncwarp();
    if (elect()) {
      await_store_sources<0>();
      int bytes = 0;
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        const Place at = origin + unit_place(piece * PIECE_UNITS);
        if (!split.owns(piece) || at.row >= origin.row_end) continue;
        destination.fetched_map->load<1>({at.column, at.row, schedule.plane(origin.group)}, buffer(piece * PIECE_UNITS), fetched);
        bytes += PIECE_BYTES;
      }
      fetched.arrive_expecting(bytes);
    }
    __syncwarp();
  }

  DEVICE void await_fetch() {
    fetched.wait(parity);
    parity ^= 1;
  }

  DEVICE Vector<Fetched, 4 * RUN> take(int unit) const {
    Vector<Fetched, 4 * RUN> values;
    if constexpr (FETCHED) load_matrices<SWAPPED>(matrix_row(unit), values.words);
    else values = {};
    return values;
  }

  DEVICE void put(const Tile& origin, int unit, const Unit& values) {
    if (unit < UNITS - DEFERRED) return stage(origin, unit, values);
    held[unit - (UNITS - DEFERRED)] = values;
    held_origin = origin;
    holding = true;
  }

  DEVICE void flush() {
    if (!holding) return;
#pragma unroll
    for (int i = 0; i < DEFERRED; i++) stage(held_origin, UNITS - DEFERRED + i, held[i]);
    holding = false;
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() {
    flush();
    if (elect()) await_store_sources<0>();
  }

  DEVICE void stage(const Tile& origin, int unit, const Unit& values) {
    const int within = unit % PIECE_UNITS;
    if (unit % BURST_UNITS == 0 && !WHOLE) {
      if (elect()) await_store_sources<WARP_STAGING_BYTES / (BURST * PIECE_BYTES) - 1>();
      __syncwarp();
    }
    if constexpr (sizeof(Output) != 2) {
#pragma unroll
      for (int run = 0; run < 4; run++) {
        const Place at = run_place(within, run);
        store_shared(buffer(unit) + swizzled(at.row * PIECE_ROW_BYTES + at.column * sizeof(Output)), run_of(values, run));
      }
    } else {
      store_matrices<SWAPPED>(matrix_row(unit), values.words);
    }
    if ((unit + 1) % BURST_UNITS == 0 || unit + 1 == UNITS) send(origin, unit - unit % BURST_UNITS);
  }

  DEVICE void send(const Tile& origin, int first_unit) {
    const auto each_piece = [&](auto visit) {
#pragma unroll
      for (int unit = first_unit; unit < first_unit + BURST_UNITS; unit += PIECE_UNITS)
        if (unit < UNITS) visit(origin + unit_place(unit), buffer(unit));
    };
    const Destination& destination = destinations.of(origin.group);
    const auto boxed = [&](Place at) { return schedule.boxed(origin, at.row + PIECE_ROWS); };
    fence_for_tma();
    __syncwarp();
    if (elect()) {
      each_piece([&](Place at, u32 source) {
        if (boxed(at)) destination.map->store({at.column, at.row, schedule.plane(origin.group)}, source, destination.evict);
      });
      commit_stores();
    }
    each_piece([&](Place at, u32 source) {
      if (!boxed(at)) scatter(destination, origin, at, source);
    });
    if (paced && first_unit + BURST_UNITS < UNITS) __nanosleep(destination.pace);
    if (!WHOLE) offset = (offset + BURST * PIECE_BYTES) % WARP_STAGING_BYTES;
  }

  // Copies a piece out row by row, 16 bytes a lane.
  DEVICE void scatter(const Destination& destination, const Tile& origin, Place corner, u32 source) const {
    constexpr int COUNT = 16 / sizeof(Output);
#pragma unroll
    for (int start = 0; start < PIECE_BYTES; start += 32 * 16) {
      const u32 byte = start + threadIdx.x % 32 * 16;
      const int row = corner.row + byte / PIECE_ROW_BYTES;
      if (byte >= PIECE_BYTES || row >= origin.row_end) continue;
      destination.result.store(schedule.output_row(origin.group, row), corner.column + byte % PIECE_ROW_BYTES / sizeof(Output),
                               load_shared<Output, COUNT>(source + swizzled(byte)));
    }
  }
};
