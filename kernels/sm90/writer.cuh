// From a warp's sums to the output, through the line's epilogue.
//
// Operands that vary along one side only, such as a bias, are loaded before the main loop. Along the wide
// side each lane holds a different part, and the others get it by a shuffle. Operands that vary along both
// are loaded LOOKAHEAD units ahead, unless staging.cuh has FETCHED them.
#pragma once
#include "sm90/staging.cuh"

// A cubin lists its symbols in the order of their first use, and lock files hash cubins.
static_assert(sizeof(Epilogue::Operands<RUN>) > 0);

template <class Schedule> struct FormulaFor { using Type = Epilogue; };

template <class Schedule> struct Writer {
  using Formula = typename FormulaFor<Schedule>::Type;
  using Operands = typename Formula::template Operands<RUN>;
  static constexpr int TALL_KIND = SWAPPED ? BY_COLUMN : BY_ROW, WIDE_KIND = SWAPPED ? BY_ROW : BY_COLUMN;
  static constexpr int LANES_SPAN = 32 * RUN, WIDE_LOADS = ceil_div(WIDE, LANES_SPAN);
  const Result& result;
  const Formula& epilogue;
  const Schedule& schedule;
  Split split;
  Tile origin;  // of this warp's part
  Operands tall[STACK][2], wide[WIDE_LOADS], both[UNITS][4];

  DEVICE Writer(const Result& result, const Formula& epilogue, const Schedule& schedule, Split split, const Tile& origin)
      : result(result), epilogue(epilogue), schedule(schedule), split(split), origin(origin) {
#pragma unroll
    for (int i = 0; i < 2 * STACK; i++) tall[i / 2][i % 2] = load<TALL_KIND, RAGGED>(place(tall_offset(i / 2, i % 2), 0));
#pragma unroll
    for (int i = 0; i < WIDE_LOADS; i++) wide[i] = load<WIDE_KIND, true>(place(0, i * LANES_SPAN + threadIdx.x % 32 * RUN));
#pragma unroll
    for (int unit = 0; unit < LOOKAHEAD; unit++) load_unit(unit);
  }

  template <int KIND, bool CLAMPED> DEVICE Operands load(Place offset) const {
    const Place at = origin + offset;
    const int row = max(schedule.output_row(origin.group, min(u32(at.row), u32(origin.row_end - 1))), 0);
    const int column = section_of(origin.group) * result.columns + at.column;
    return epilogue.template load<RUN, CLAMPED, KIND>(u32(row) / SECTIONS, column, SECTIONS * result.columns);
  }

  DEVICE void load_unit(int unit) {
    if (unit >= UNITS || !split.owns(unit / PIECE_UNITS)) return;
#pragma unroll
    for (int run = 0; run < 4; run++) both[unit][run] = load<BY_BOTH, RAGGED>(run_place(unit, run));
  }

  template <class Stager> DEVICE void write(Sums& sums, Stager& staging) {
    if constexpr (FETCHED) staging.await_fetch();
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      // The fence that ends a burst of pieces waits for every load in flight, so loads start right after one.
      if (unit % BURST_UNITS == 0)
#pragma unroll
        for (int i = 0; i < BURST_UNITS; i++) load_unit(unit + LOOKAHEAD + i);
      if (!split.owns(unit / PIECE_UNITS)) continue;
      const Operands& held = wide[unit % SLAB_UNITS * 8 * RUN / LANES_SPAN];
      const Operands spread[] = {Formula::template from_lane<WIDE_KIND>(held, wide_offset(unit, 0) / RUN),
                                 Formula::template from_lane<WIDE_KIND>(held, wide_offset(unit, 1) / RUN)};
      const auto fetched = staging.take(unit);
      Real values[4 * RUN];
#pragma unroll
      for (int run = 0; run < 4; run++) {
        const Operands &down = tall[unit / SLAB_UNITS][tall_half(run)], &across = spread[wide_half(run)];
        const Operands operands = Formula::merge(SWAPPED ? across : down, SWAPPED ? down : across, both[unit][run]);
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          const int within = run * RUN + i, output = unit * 4 * RUN + within;
          values[within] = epilogue.apply(operands, i, sums.at(0, output), sums.at(PRODUCTS - 1, output), widen(fetched[within]));
        }
      }
      const Unit rounded = narrow_run<Output>(values);
#pragma unroll
      for (int run = 0; run < 4 * !STAGED; run++)
        if (const Place at = origin + run_place(unit, run); u32(at.row) < u32(origin.row_end))
          result.store(schedule.output_row(origin.group, at.row), at.column, run_of(rounded, run));
      if constexpr (STAGED) staging.put(origin, unit, rounded);
    }
  }
};

// norm.cuh has its own of these two.
template <class Destinations> DEVICE void initialise_mailboxes(const Destinations&, Shared, int) {}
template <class Destinations, class Schedule, class Stager>
DEVICE void write_tile(const Destinations&, Writer<Schedule>& writer, Sums& sums, Stager& staging, Shared, int) {
  writer.write(sums, staging);
}
