// Barriers, and the shared memory of other blocks in a cluster. Shared addresses are 32-bit offsets.
#pragma once
#include "common/types.cuh"
#include "kimectl/timeline.cuh"

// True in one lane of a converged warp, the same one each time. The compiler then knows that a single
// thread runs the branch, and keeps TMA's operands in uniform registers.
DEVICE bool elect() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

DEVICE u32 remote(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Relaxed, since a release would wait for every earlier store to reach L2. It publishes only
// barriers that `publish_barriers` followed.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() {
  TIMELINE_WAIT(asm volatile("barrier.cluster.wait;" ::: "memory"));
}
DEVICE void cluster_rendezvous() { cluster_arrive(), cluster_wait(); }
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

template <int THREADS> DEVICE void named_wait(int name) {
  TIMELINE_WAIT(asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(THREADS) : "memory"));
}
template <int THREADS> DEVICE void named_arrive(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(THREADS) : "memory");
}

// An mbarrier. Its phase ends when all arrivals and all expected bytes have come.
struct Barrier {
  u32 address;

  DEVICE void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  DEVICE void arrive_in(u32 rank, bool wanted) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                 ::"r"(remote(address, rank)), "r"(u32(wanted)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Returns once the phase of this parity has ended. On a new barrier, parity 1 returns at once.
  DEVICE void wait(u32 parity) const {
    TIMELINE_WAIT(asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address), "r"(parity) : "memory"));
  }
  // The same for data that other blocks `send`. Their stores release at the cluster's scope, which this must match.
  DEVICE void wait_for_cluster(u32 parity) const {
    TIMELINE_WAIT(asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address), "r"(parity) : "memory"));
  }
  // For the timeline alone: it waits ahead of a main loop's first wait, so that the loop itself needs no marker.
  DEVICE void mark_first_fill(u32 parity) const {
#ifdef KIMECTL_TIMELINE
    TIMELINE_PHASE("first fill");
    wait(parity);
    TIMELINE_PHASE("main loop");
#endif
  }
};

// Stores 16 bytes in block `rank`, and counts them on that block's `barrier`.
DEVICE void send(u32 rank, u32 address, Barrier barrier, const u32 (&words)[4]) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(remote(address, rank)), "r"(remote(barrier.address, rank)), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]) : "memory");
}
