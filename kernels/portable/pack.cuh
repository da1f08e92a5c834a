// Moves rows of a weight between a logical matrix, of any type and strides, and the device's layout.
//
// The layout is rows with a pitch or, with TILED, [ceil(columns / BLOCK)][rows][BLOCK] padded with zeros, in
// which a tile of any height is contiguous. Each thread moves RUN elements that are neighbours on the device.
#pragma once
#include "common/any_type.cuh"
#include "common/vector.cuh"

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

// Elements of `logical` at `start + i * step`, for i from `low` to before `high`, belong at `to[i]`.
struct Run {
  Element* to;
  i64 start, step;
  int low, high;
  int inside;  // the elements from here on are padding

  // CHECK only sets `*overflowed`.
  DEVICE void move(const Logical& logical, int mode, int* overflowed) const {
    Element* const from = static_cast<Element*>(logical.data) + start;
    const bool verbatim = logical.dtype == DTYPE;
    if (verbatim && mode == PACK && low == 0 && high == RUN && u64(to) % 16 == 0) {
      Vector<Element, RUN> run;
      if (step == 1 && u64(from) % 16 == 0) {
        run.read(from);
      } else {
#pragma unroll
        for (int i = 0; i < RUN; i++) run.put(i, from[i * step]);
      }
      return run.write(to);
    }
#pragma unroll 1
    for (int i = low; i < high; i++) {
      if (mode == UNPACK) from[i * step] = to[i];
      else if (mode == PACK) to[i] = verbatim ? from[i * step] : narrow<Element>(logical.read(start + i * step));
      else if (overflows(logical.read(start + i * step))) *overflowed = 1;
    }
    for (int i = max(inside, 0); TILED && mode == PACK && i < RUN; i++) to[i] = Element{};
  }
};

// Row 0 of `logical` is row `first` of the weight.
DEVICE void pack(const Logical& logical, Element* packed, int rows, int columns, int pitch, int first, int count,
                 int mode, int* overflowed) {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 runs = ceil_div(pitch, RUN);
  const i64 row = index / runs;
  if (row >= count) return;
  const int column = (index - row * runs) * RUN, inside = min(RUN, columns - column);
  Element* const to = packed + (TILED ? (i64(column / BLOCK) * rows + first + row) * BLOCK + column % BLOCK
                                      : (first + row) * pitch + column);
  const i64 start = row * logical.row_stride + column * logical.column_stride;
  Run{to, start, logical.column_stride, 0, inside, inside}.move(logical, mode, overflowed);
}

// A filter [filters][channels][taps] becomes the TILED matrix whose columns are [taps][channels], with each tap's
// channels padded to a multiple of BLOCK. Its logical rows are dense, and may start and end inside a filter.
// Threads go through a block of channels and then through the taps, so that neighbours read the same lines.
DEVICE void pack_filter(const Logical& logical, Element* packed, int filters, int channels, int taps, int columns,
                        int first, int count, int mode, int* overflowed) {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, line = index / (BLOCK / RUN);
  const i64 begin = i64(first) * columns, size = i64(count) * columns, filter_size = i64(channels) * taps;
  const int blocks = ceil_div(channels, BLOCK), tap = line % taps, block = line / taps % blocks;
  const int within = index % (BLOCK / RUN) * RUN, channel = block * BLOCK + within;
  const i64 filter = begin / filter_size + line / taps / blocks;
  if (filter * filter_size >= begin + size) return;
  const i64 start = filter * filter_size + i64(channel) * taps + tap - begin;
  const int inside = min(RUN, channels - channel);
  // How many of the run's elements come before this index of `logical`.
  const auto before = [&](i64 limit) { return int(min(i64(inside), max(limit - start + taps - 1, i64(0)) / taps)); };
  Element* const to = packed + ((i64(tap) * blocks + block) * filters + filter) * BLOCK + within;
  Run{to, start, taps, before(0), before(size), inside}.move(logical, mode, overflowed);
}
