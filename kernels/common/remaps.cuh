// Reading a run of a stepped range, a gather, a padding, a flip or a resizing to the nearest pixel.
#pragma once
#include "common/lookups.cuh"

template <int COUNT> DEVICE Vector<i32, COUNT> count_by(u32 column, u32 start, u32 step) {
  Vector<i32, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) run.put(i, start + (column + i) * step);
  return run;
}

// Each element has an id of its own, which counts steps of `pitch` from the element's own column.
template <int COUNT, class T, class Id>
DEVICE Vector<T, COUNT> gather_run(const T* row, i64 stride, i64 pitch, i64 extent, const Id* ids, i64 id_stride, int column,
                                   int columns, Faults faults) {
  Vector<T, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const u32 at = column_inside(column, i, columns);
    run.put(i, look_up<1, 1, false>(row + at * stride, pitch, extent, ids[at * id_stride], 0, 1, faults)[0]);
  }
  return run;
}

// The place that is read for one at or past an end of its axis, or -1 for the filler.
DEVICE int pad_constant(int place, int extent) { return u32(place) < u32(extent) ? place : -1; }
DEVICE int pad_edge(int place, int extent) { return max(0, min(place, extent - 1)); }
DEVICE int pad_wrap(int place, int extent) { return place < 0 ? extent - 1 - u32(-1 - place) % extent : u32(place) % extent; }
DEVICE int pad_reflect(int place, int extent) {
  const u32 period = max(2 * u32(extent - 1), 1u), phase = u32(abs(place)) % period;
  return min(phase, period - phase);
}

DEVICE int nearest(int place, f32 shift, f32 step, int extent) { return min(int((f32(place) + shift) * step), extent - 1); }

// `source` gives the place along the row that each column is read from.
template <int COUNT, class T, class Source>
DEVICE Vector<T, COUNT> remap_run(const T* row, T filler, int column, int columns, Source source) {
  Vector<T, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const int place = source(int(column_inside(column, i, columns)));
    run.put(i, place < 0 ? filler : row[place]);
  }
  return run;
}
