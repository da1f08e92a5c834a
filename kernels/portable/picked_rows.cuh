// The anchor for an `embedding` from a quantised table. An id outside the table gives NaN, as in `look_up`.
#pragma once
#include "common/faults.cuh"
#include "portable/pointwise.cuh"

template <class Table, class Id> struct PickedRows {
  Table table;  // the anchor that gives all of it
  const Id* ids;
  Faults faults;

  DEVICE void operator()(int row, int column, Real (&values)[RUN]) const {
    const i64 id = ids[row];
    if (u64(id) < u64(table.weight.rows)) return table(id, column, values);
    faults.report(ID_OUTSIDE, id, table.weight.rows);
#pragma unroll
    for (Real& value : values) value = __uint_as_float(~0u);
  }
};
