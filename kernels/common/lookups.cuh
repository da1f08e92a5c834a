// Reading a run of a formula's operand that does not lie in a plain row.
#pragma once
#include "common/faults.cuh"
#include "common/vector.cuh"

// Places past the row's end read its last element, as in `load_run`.
DEVICE u32 column_inside(int column, int i, int columns) { return min(u32(column) + i, u32(columns - 1)); }

template <int COUNT, class T> DEVICE Vector<T, COUNT> load_strided(const T* row, i64 stride, int column, int columns) {
  Vector<T, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) run.put(i, row[column_inside(column, i, columns) * stride]);
  return run;
}

template <int COUNT> DEVICE Vector<i32, COUNT> count_from(int column) {
  Vector<i32, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) run.put(i, column + i);
  return run;
}

template <int COUNT> DEVICE void check_exact(const Vector<i64, COUNT>& run, Faults faults) {
  constexpr i64 MOST = 1ll << 53;
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    if (run[i] > MOST || run[i] < -MOST) faults.report(INEXACT_INTEGER, run[i], MOST);
}

// An id outside the table gives NaN, or 0 in a table of integers.
template <int COUNT, int ALIGNMENT, bool RAGGED, class T>
DEVICE Vector<T, COUNT> look_up(const T* table, i64 pitch, i64 rows, i64 id, int column, int columns, Faults faults) {
  if (u64(id) < u64(rows)) return load_run<COUNT, ALIGNMENT, RAGGED>(table + id * pitch, column, columns);
  faults.report(ID_OUTSIDE, id, rows);
  Vector<T, COUNT> run;
#pragma unroll
  for (u32& word : run.words) word = IS_INTEGER<T> || SAME<T, i64> || SAME<T, bool> ? 0 : ~0u;
  return run;
}

// The same of a table that a product reads too, which lies as kernels/portable/pack.cuh tiles it.
template <int COUNT, int BLOCK, class T>
DEVICE Vector<T, COUNT> look_up_tiled(const T* table, i64 rows, i64 id, int column, int columns, Faults faults) {
  const u32 block = min(u32(column), u32(columns - 1)) / BLOCK;
  return look_up<COUNT, COUNT, false>(table + block * rows * BLOCK, BLOCK, rows, id, u32(column) % BLOCK, BLOCK, faults);
}

// Gives `run` those of its elements that lie in one part of a joined row. `column` counts from the part's start.
// Every part's start and width are multiples of ALIGNMENT.
template <int ALIGNMENT, class T, int COUNT> DEVICE void splice(Vector<T, COUNT>& run, const T* part, int column, int width) {
  if constexpr (ALIGNMENT % COUNT == 0) {
    if (u32(column) < u32(width)) run.read(part + column);
  } else {
    const Vector<T, COUNT> before = run;
#pragma unroll
    for (int i = 0; i < COUNT; i++) run.put(i, u32(column + i) < u32(width) ? part[column + i] : before[i]);
  }
}

template <int COUNT, class T> DEVICE Vector<T, COUNT> repeated(T element) {
  Vector<T, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) run.put(i, element);
  return run;
}

// `phase` counts turns in units of 2^-64, so whole turns have dropped out exactly at any position.
DEVICE void sine_cosine(u64 phase, f32& sine, f32& cosine) {
  __sincosf(f32(i32(phase >> 32)) * (3.14159265358979f * 0x1p-31f), &sine, &cosine);
}
DEVICE void sine_cosine(u64 phase, f64& sine, f64& cosine) { sincospi(f64(i64(phase)) * 0x1p-63, &sine, &cosine); }

// The first 2 * PAIRS columns of a head turn, each pair by its `turns` for each position, and grow by `scale`.
template <class Out, int COUNT, int ALIGNMENT, bool INTERLEAVED, class T, int PAIRS>
DEVICE Vector<Out, COUNT> rotate(const T* head, const u64 (&turns)[PAIRS], i64 position, int column, int columns, Out scale = 1) {
  constexpr bool IN_RUNS = ALIGNMENT % COUNT == 0 && (INTERLEAVED ? COUNT % 2 == 0 : PAIRS % COUNT == 0);
  const auto partner = [](u32 own) { return own >= 2 * PAIRS ? own : INTERLEAVED ? own ^ 1 : own < PAIRS ? own + PAIRS : own - PAIRS; };
  const auto own = load_run<COUNT, ALIGNMENT, true>(head, column, columns);
  const u32 start = IN_RUNS ? min(u32(column), u32(columns - COUNT)) : column;
  Vector<T, COUNT> others;
  if constexpr (IN_RUNS && !INTERLEAVED) others.read(head + partner(start));
  Vector<Out, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const u32 at = IN_RUNS ? start + i : column_inside(column, i, columns);
    const T other = !IN_RUNS ? head[partner(at)] : INTERLEAVED ? own[i ^ 1] : others[i];
    const bool is_first = INTERLEAVED ? at % 2 == 0 : at < PAIRS;
    Out sine, cosine;
    sine_cosine(position * turns[(INTERLEAVED ? at / 2 : at) % PAIRS], sine, cosine);
    const Out x = widen(own[i]), turned = fma(x, cosine, Out(widen(other)) * (is_first ? -sine : sine));
    run.put(i, at < 2 * PAIRS ? turned * scale : x);
  }
  return run;
}
