// Asynchronous copies from a matrix to its panels, a step at a time. What lies outside it arrives as zeros.
#pragma once
#include <cutlass/arch/memory_sm80.h>

#include "portable/gemm/panel.cuh"

// A step's copies are issued in this many parts, between the multiplications.
constexpr int PARTS = 3;

template <int ACCESS> DEVICE void copy_or_zero(u8* to, const u8* from, bool inside) {
  using Cache = cutlass::arch::CacheOperation;
  cutlass::arch::cp_async_zfill<ACCESS, ACCESS == 16 ? Cache::Global : Cache::Always>(to, from, inside);
}

// Copies the first `bytes` of 16, which CUTLASS's form cannot, and zeroes the rest.
DEVICE void copy_start(u8* to, const u8* from, int bytes) {
  const u32 address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
}

// How a team's threads share a panel: each has one place in a line, and takes it in every STRIDE-th line.
template <class Panel, int ACCESS> struct Share {
  static constexpr u32 WIDTH = Panel::LINE_BYTES / ACCESS, STRIDE = TEAM_THREADS / WIDTH;
  static constexpr int PASSES = ceil_div(Panel::LINES, STRIDE);
  static_assert(STRIDE * WIDTH == TEAM_THREADS);

  DEVICE static u32 line() { return teammate() / WIDTH; }
  DEVICE static u32 byte() { return teammate() % WIDTH * ACCESS; }

  template <class Copy> DEVICE static void each(Panel panel, int part, Copy copy) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const bool exists = (pass + 1) * STRIDE <= Panel::LINES || line() + pass * STRIDE < Panel::LINES;
      if (pass * PARTS / PASSES == part && exists) copy(pass, panel.at(line(), byte(), pass * STRIDE, 0));
    }
  }
};

// Strides are in bytes: from line to line, from step to step, and from one matrix of a batch to the next.
// With PADDED, a row may end inside an access, and what follows it may be anything.
template <class Panel, int ACCESS, bool PADDED> struct Matrix {
  using Threads = Share<Panel, ACCESS>;
  const u8* data;
  i64 line_stride, step_stride, matrix_stride;

  struct Reader {
    const u8* next;
    i64 pass_stride, step_stride;
    int lines, elements;  // that are left, from this thread's first line and from its place in a line

    DEVICE void copy(Panel panel, int part) const {
      const int limit = elements > 0 ? lines : 0, bytes = min(elements, int(16 / sizeof(XElement))) * sizeof(XElement);
      Threads::each(panel, part, [&](int pass, u8* to) {
        const bool inside = int(pass * Threads::STRIDE) < limit;
        if constexpr (PADDED) copy_start(to, next + pass * pass_stride, inside ? bytes : 0);
        else copy_or_zero<ACCESS>(to, next + pass * pass_stride, inside);
      });
    }

    DEVICE void advance(int steps) {
      next += steps * step_stride;
      (Panel::TRANSPOSED ? lines : elements) -= steps * DEPTH;
    }
  };

  // From row `first` of a matrix that has `rows` more, each of `depth` elements.
  DEVICE Reader reader(int matrix, int first, int rows, int depth) const {
    const int line = Threads::line(), element = Threads::byte() / sizeof(XElement);
    const i64 row_stride = Panel::TRANSPOSED ? sizeof(XElement) : line_stride;
    const u8* start = data + matrix * matrix_stride + first * row_stride + line * line_stride + Threads::byte();
    const int lines = Panel::TRANSPOSED ? depth : rows, elements = Panel::TRANSPOSED ? rows : depth;
    return {start, Threads::STRIDE * line_stride, step_stride, lines - line, elements - element};
  }
};
