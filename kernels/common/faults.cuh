// Telling the host of a value that a kernel cannot use. kimectl/base/faults.py has the messages.
#pragma once
#include "common/types.cuh"

enum Fault {
  ID_OUTSIDE = 1, BAD_END, SEQUENCE_TOO_LONG, INEXACT_INTEGER, PAGE_OUTSIDE, LENGTH_TOO_SHORT, LENGTH_PAST_TABLE,
  BAD_LOGITS, BAD_SAMPLING
};

struct Faults {
  i64* record;  // in the host's memory, or null

  // Of the threads that report in one call, the first keeps the record. An atomic is sound there, since
  // the host touches it only between calls.
  DEVICE void report(Fault kind, i64 value, i64 limit) const {
    if (!record || *static_cast<volatile i64*>(record)) return;
    if (atomicCAS(reinterpret_cast<u64*>(record), 0, ~0ull)) return;
    record[1] = value, record[2] = limit;
    __threadfence_system();
    *static_cast<volatile i64*>(record) = kind;
  }
};
