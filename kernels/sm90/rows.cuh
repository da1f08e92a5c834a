// A product's x, which is a matrix as it stands.
#pragma once
#include "sm90/layout.cuh"
#include "sm90/tma.cuh"

struct Rows {
  DEVICE static void prefetch(const TensorMap& map, int row, int step) { map.prefetch({step * STEP_DEPTH, row, 0}); }

  template <int BLOCKS> DEVICE static void load(const TensorMap& map, int row, int step, u32 destination, Barrier landed) {
    map.load<BLOCKS>({step * STEP_DEPTH, row, 0}, destination, landed);
  }
};
