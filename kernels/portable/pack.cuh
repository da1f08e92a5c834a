// Moves rows of a weight between a logical matrix, of any type and strides, and the device's layout.
//
// The layout is dense rows or, with TILED, [ceil(columns / 64)][rows][64] padded with zeros, in which a
// tile of any height is contiguous. Each thread moves RUN elements of one row.
#pragma once
#include "common/any_type.cuh"
#include "common/vector.cuh"

enum Mode { PACK, CHECK, UNPACK };

struct Logical {
  void* data;
  int dtype;
  i64 row_stride, column_stride;

  DEVICE f64 read(i64 index) const { return read_element(data, dtype, index); }
};

DEVICE bool overflows(f64 value) {
  if constexpr (IS_INTEGER<Element>) return widen(narrow<Element>(value)) != value;
  else return isfinite(value) && fabs(value) >= OVERFLOW_AT;
}

// Row 0 of `logical` is row `first` of the weight. CHECK only sets `*overflowed`; UNPACK needs dense rows.
DEVICE void pack(const Logical& logical, Element* packed, int rows, int columns, int first, int count, int mode,
                 int* overflowed) {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 runs = TILED ? ceil_div(columns, 64) * (64 / RUN) : ceil_div(columns, RUN);
  const i64 row = index / runs;
  if (row >= count) return;
  const int column = (index - row * runs) * RUN, inside = min(RUN, columns - column);
  Element* const to = packed + (TILED ? (i64(column / 64) * rows + first + row) * 64 + column % 64
                                      : (first + row) * columns + column);
  const i64 start = row * logical.row_stride + column * logical.column_stride;
  Element* const from = static_cast<Element*>(logical.data) + start;

  const bool verbatim = logical.dtype == DTYPE;
  if (verbatim && logical.column_stride == 1 && inside == RUN && (u64(from) | u64(to)) % 16 == 0) {
    Vector<Element, RUN> run;
    run.read(mode == UNPACK ? to : from);
    if (mode != CHECK) run.write(mode == UNPACK ? from : to);
    return;
  }
  for (int i = 0; i < (TILED && mode == PACK ? RUN : inside); i++) {
    const i64 along = i * logical.column_stride;
    if (mode == UNPACK) from[i] = to[i];
    else if (mode == PACK) to[i] = i >= inside ? Element{} : verbatim ? from[along] : narrow<Element>(logical.read(start + along));
    else if (overflows(logical.read(start + along))) *overflowed = 1;
  }
}

// A filter [filters][channels][taps] becomes the TILED matrix whose columns are [taps][channels], with each
// tap's channels padded to a multiple of 64. Its logical rows are dense, and each thread moves one element.
DEVICE void pack_filter(const Logical& logical, Element* packed, int filters, int channels, int taps, int columns,
                        int first, int count, int mode, int* overflowed) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, whole = i64(first) * columns + index;
  if (index >= i64(count) * columns) return;
  const i64 tap = whole % taps, channel = whole / taps % channels, filter = whole / taps / channels;
  Element* const to = packed + ((tap * ceil_div(channels, 64) + channel / 64) * filters + filter) * 64 + channel % 64;
  Element* const from = static_cast<Element*>(logical.data) + index;
  if (mode == UNPACK) {
    *from = *to;
  } else if (mode == PACK) {
    *to = logical.dtype == DTYPE ? *from : narrow<Element>(logical.read(index));
    for (int i = 1; channel == channels - 1 && (channel + i) % 64; i++) to[i] = Element{};
  } else if (overflows(logical.read(index))) {
    *overflowed = 1;
  }
}
