// Split-K across a cluster, with no workspace, no atomics and a fixed order of addition.
//
// Each piece of the tile has one owning block. The others send their sums for it straight from registers
// into the owner's inbox, lane for lane, so that the owner ends with whole sums in the usual layout.
#pragma once
#include "sm90/shared.cuh"
#include "sm90/sums.cuh"

struct Split {
  u32 rank, warp;

  DEVICE u32 owner(int piece) const { return (warp * PIECES + piece) % SPLIT; }
  DEVICE bool owns(int piece) const { return SPLIT == 1 || owner(piece) == rank; }

  DEVICE static int incoming_bytes(int rank) {
    return (CONSUMER_WARPS * PIECES + SPLIT - 1 - rank) / SPLIT * (SPLIT - 1) * PIECE_SUM_BYTES;
  }

  // An inbox that overwrites the stages must wait until every block has finished with them, producers included.
  DEVICE static void pass() {
    cluster_wait();
    if constexpr (!INBOX_APART) cluster_rendezvous();
  }

  DEVICE void combine(Shared shared, Sums& sums) const {
    if constexpr (!INBOX_APART) cluster_rendezvous();
    each_quad(shared, false, [&](int piece, int product, int output, u32 cell) {
      const u32 sender = (rank + SPLIT - 1 - owner(piece)) % SPLIT;
      Vector<Sum, 4> quad;
#pragma unroll
      for (int i = 0; i < 4; i++) quad.put(i, sums.at(product, output + i));
      send(owner(piece), cell + sender * PIECE_SUM_BYTES, shared.delivered(), quad.words);
    });
    shared.delivered().wait_for_cluster(0);
    each_quad(shared, true, [&](int, int product, int output, u32 cell) {
#pragma unroll
      for (int sender = 0; sender < SPLIT - 1; sender++) {
        const auto quad = load_shared<Sum, 4>(cell + sender * PIECE_SUM_BYTES);
#pragma unroll
        for (int i = 0; i < 4; i++) sums.at(product, output + i) += quad[i];
      }
    });
  }

  // Visits this thread's sums four at a time, in the pieces that this block owns or in the others.
  // `cell` is where the first sender's copy of them lies in the owner's inbox.
  template <class Visit> DEVICE void each_quad(Shared shared, bool owned, Visit visit) const {
    constexpr int QUADS = PIECE_OUTPUTS / 4;
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      if (owns(piece) != owned) continue;
      const u32 slot = (warp * PIECES + piece) / SPLIT;
      const u32 cells = shared.inbox() + slot * (SPLIT - 1) * PIECE_SUM_BYTES + threadIdx.x % 32 * 16;
#pragma unroll
      for (int quad = 0; quad < PRODUCTS * QUADS; quad++)
        visit(piece, quad / QUADS, piece * PIECE_OUTPUTS + quad % QUADS * 4, cells + quad * 32 * 16);
    }
  }
};
