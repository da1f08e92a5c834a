// Where a sequence's tokens lie in a paged cache. Needs PAGE, the tokens of a page, which is 0 without a cache.
#pragma once
#include "common/faults.cuh"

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

  // The page of a token below `room()`. One outside the cache is reported, and gives -1.
  DEVICE int find(int sequence, u32 token, Faults faults) const {
    const int page = table[i64(sequence) * width + token / max(PAGE, 1)];
    if (u32(page) < u32(count)) return page;
    faults.report(PAGE_OUTSIDE, page, count);
    return -1;
  }
};
