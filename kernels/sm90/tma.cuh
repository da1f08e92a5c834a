// The tensor memory accelerator. Every tiled map has three axes. Loads read zeros outside the tensor, and
// stores skip what lies outside it, which is how ragged tiles and a run-time M need no padding.
#pragma once
#include "sm90/cluster.cuh"

struct Corner { int inner, middle, outer; };

struct alignas(64) TensorMap {
  u8 opaque[128];

  DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  DEVICE void prefetch(Corner at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 ::"l"(this), "r"(at.inner), "r"(at.middle), "r"(at.outer) : "memory");
  }

  // With BLOCKS above 1, the box lands at the same address, and on the same barrier, in all of them.
  // What is `read_once` is the first to leave L2. Other loads must carry no policy at all, not even
  // evict_normal: with one, lines that many blocks read at once arrive at half the rate.
  template <int BLOCKS> DEVICE void load(Corner at, u32 destination, Barrier landed, bool read_once = false) const {
#define LOAD(qualifiers, operands)                                                                           \
  asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"                    \
               "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" qualifiers      \
               " [%4], [%0, {%1, %2, %3}], [%5]" operands "; }"                                              \
               ::"l"(this), "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(destination), "r"(landed.address), \
               "h"(u16((1 << BLOCKS) - 1)) : "memory")
    if (BLOCKS == 1 && read_once) LOAD(".L2::cache_hint", ", once");
    else if (BLOCKS == 1) LOAD("", "");
    else if (read_once) LOAD(".multicast::cluster.L2::cache_hint", ", %6, once");
    else LOAD(".multicast::cluster", ", %6");
#undef LOAD
  }

  DEVICE void store(Corner at, u32 source, bool evict) const {
#define STORE(qualifiers, operands)                                                       \
  asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;" \
               "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group" qualifiers         \
               " [%0, {%1, %2, %3}], [%4]" operands "; }"                                 \
               ::"l"(this), "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(source) : "memory")
    if (evict) STORE(".L2::cache_hint", ", once");
    else STORE("", "");
#undef STORE
  }
};

// Contiguous bytes, which need no map. The policy is as in TensorMap::load.
DEVICE void load_bytes(const u8* source, int bytes, u32 destination, Barrier landed, bool read_once) {
#define LOAD(qualifiers, operands)                                                            \
  asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"     \
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" qualifiers \
               " [%0], [%1], %2, [%3]" operands "; }"                                         \
               ::"r"(destination), "l"(source), "r"(bytes), "r"(landed.address) : "memory")
  if (read_once) LOAD(".L2::cache_hint", ", once");
  else LOAD("", "");
#undef LOAD
}

DEVICE void prefetch_bytes(const u8* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING of this thread's committed stores have read their shared memory.
template <int PENDING> DEVICE void await_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
