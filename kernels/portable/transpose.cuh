// Swaps the last two axes of a tensor, and applies an epilogue.
//
// A block takes a TILE by TILE square through shared memory, so that it both reads and writes runs along rows.
// With VERBATIM there is no epilogue, and bits are kept: rounding to FP8 would saturate an infinity.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

constexpr int RUN = 8, LANES = TILE / RUN, ROWS_AT_ONCE = THREADS / LANES;

// `x` is dense, and each of its matrices is `rows` by `columns`.
DEVICE void transpose(const Element* x, int rows, int columns, const Result& result, const Epilogue& epilogue) {
  // The extra word spreads a column over the banks.
  __shared__ alignas(8) Element tile[TILE][TILE + ceil_div(4, sizeof(Element))];
  allow_next_kernel();
  const u32 down = ceil_div(rows, TILE), across = ceil_div(columns, TILE);
  const int matrix = blockIdx.x / across / down;
  const int first_row = blockIdx.x / across % down * TILE, first_column = blockIdx.x % across * TILE;
  const int line = threadIdx.x / LANES, along = threadIdx.x % LANES * RUN;
  await_previous_kernel();

#pragma unroll
  for (int step = 0; step < TILE; step += ROWS_AT_ONCE) {
    const i64 row = i64(matrix) * rows + min(first_row + line + step, rows - 1);
    const auto run = load_run<RUN, ELEMENT_ALIGNMENT, true>(x + row * columns, first_column + along, columns);
#pragma unroll
    for (int i = 0; i < RUN; i++) tile[line + step][along + i] = run[i];
  }
  __syncthreads();

  for (int column = line; column < min(TILE, columns - first_column); column += ROWS_AT_ONCE) {
    const int row = matrix * columns + first_column + column;
    const auto operands = epilogue.load<RUN, true>(row, first_row + along, rows);
    Vector<Output, RUN> run;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const Element element = tile[along + i][column];
      Output value;
      if constexpr (VERBATIM) memcpy(&value, &element, sizeof(value));
      else value = narrow<Output>(Epilogue::apply(operands, i, Real(widen(element))));
      run.put(i, value);
    }
    result.store(row, first_row + along, run);
  }
}
