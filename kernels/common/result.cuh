// Where a kernel's values go. Needs Output and OUTPUT_ALIGNMENT.
#pragma once
#include "common/vector.cuh"

struct Result {
  Output* data;
  int rows, columns, pitch;

  // Stores the part of `run` that lies inside the tensor.
  template <int COUNT> DEVICE void store(int row, int column, const Vector<Output, COUNT>& run) const {
    if (u32(row) < u32(rows)) store_run<OUTPUT_ALIGNMENT>(data + i64(row) * pitch, column, columns, run);
  }
};
