// Where a sequence's tokens lie, in a tensor or in a paged cache.
// Needs KV_HEADS, SIZE and PAGE, the tokens of a page, which is 0 without a cache.
#pragma once
#include "common/faults.cuh"

// Strides are in elements, and 0 along an axis that is broadcast.
template <class T> struct Strided {
  const T* data;
  i64 batch_stride, head_stride, row_stride, column_stride;

  DEVICE const T* row(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

struct Pages {
  const i32* table;
  int width;  // of the table
  int count;  // in the cache

  // The tokens that a sequence can have.
  DEVICE int room() const { return min(i64(width) * PAGE, 1ll << 30); }

  // Whether a sequence that brings `fresh` tokens can have this length. If not, that is reported.
  DEVICE bool allows(int length, int fresh, Faults faults) const {
    if (length < fresh) faults.report(LENGTH_TOO_SHORT, length, fresh);
    else if (length > room()) faults.report(LENGTH_PAST_TABLE, length, room());
    return length >= fresh && length <= room();
  }

  // For a token below `room()`.
  DEVICE int entry(int sequence, u32 token) const { return table[i64(sequence) * width + token / max(PAGE, 1)]; }

  // A page outside the cache is reported, and gives -1.
  DEVICE int checked(int page, Faults faults) const {
    if (u32(page) < u32(count)) return page;
    faults.report(PAGE_OUTSIDE, page, count);
    return -1;
  }
};

// A token's place in the cache. The page is -1 where it has none.
struct Slot {
  int page;
  u32 token;

  // Of its first element.
  DEVICE i64 index(bool of_value) const { return ((i64(page) * 2 + of_value) * PAGE + token % max(PAGE, 1)) * (KV_HEADS * SIZE); }
};

// Packed rows that are each sequence's last tokens. The attention that follows reports bad ends.
struct NewTokens {
  int rows, sequences;
  const i32 *ends, *lengths;
  Pages pages;
  Faults faults;

  DEVICE Slot slot(int row) const {
    int sequence = 0;
    for (int past = sequences; sequence < past;) {
      const int middle = sequence + (past - sequence) / 2;
      if (ends[middle] <= row) sequence = middle + 1;
      else past = middle;
    }
    if (sequence == sequences) return {-1};
    const int start = sequence ? ends[sequence - 1] : 0, stop = ends[sequence], length = lengths[sequence];
    if (start < 0 || stop > rows || !pages.allows(length, stop - start, faults)) return {-1};
    const u32 token = length - (stop - row);
    return {pages.checked(pages.entry(sequence, token), faults), token};
  }
};
