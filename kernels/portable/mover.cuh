// Copies between a caller's arrays and the fixed buffers of a plan with `device_sizes`. Needs SIZES and OUTPUTS.
//
// `move_in` runs ahead of the bucket's graph, and leaves a record of the call. `move_out` is the graph's last
// node, and learns from that record where the outputs go; one whose address is 0 is not wanted. Each row of the
// grid copies one tensor.
#pragma once
#include "common/overlap.cuh"
#include "common/vector.cuh"

// Other kernels read the sizes, so those come first.
struct Record {
  i32 sizes[SIZES];
  u8* outputs[OUTPUTS];
};

// Both ends are aligned to 16 bytes. The host's memory is microseconds away, so a thread stores nothing until it has
// asked for its batch and its odd byte.
struct Move {
  const u8* from;
  u8* to;
  i64 bytes;

  DEVICE void run() const {
    constexpr int BATCH = 4;
    const i64 first = i64(blockIdx.x) * THREADS + threadIdx.x, stride = i64(gridDim.x) * THREADS, vectors = bytes / 16;
    const i64 odd = 16 * vectors + first;
    const u8 byte = odd < bytes ? from[odd] : 0;
    for (i64 index = first; index < vectors; index += BATCH * stride) {
      uint4 held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (index + i * stride < vectors) held[i] = reinterpret_cast<const uint4*>(from)[index + i * stride];
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (index + i * stride < vectors) reinterpret_cast<uint4*>(to)[index + i * stride] = held[i];
    }
    if (odd < bytes) to[odd] = byte;
  }
};

template <int COUNT> DEVICE void move_in(const Record& call, Record* record, const Move (&moves)[COUNT]) {
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) *record = call;
  pick(moves, blockIdx.y).run();
}

template <int COUNT> DEVICE void move_out(const Move (&moves)[COUNT]) {
  const Move move = pick(moves, blockIdx.y);
  await_previous_kernel();
  if (move.to) move.run();
}
