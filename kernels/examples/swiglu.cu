// SwiGLU in CuTe: out = silu(gate) * up, over bf16 matrices. Its spec is plans/custom-swiglu.yaml.
//
// The matrices are tensors of 16-byte vectors. A block of 256 threads takes one tile, and a layout of threads
// deals the tile out, so that a warp touches 512 bytes of a row at once. The same dealing of an identity tensor
// tells each thread where its vectors lie, which masks those past the edges. There is no shared memory or barrier.
//
// COLUMNS    the length of a row, a multiple of 8
// TILE_ROWS  a tile's rows, a multiple of 2: taller tiles keep more loads in flight, shorter ones make more blocks
#include <cuda_bf16.h>

// Tensors and layouts alone. <cute/tensor.hpp> adds every copy and MMA atom, which takes far longer to compile.
#include <cute/tensor_impl.hpp>

using namespace cute;

using BlockTile = Shape<Int<TILE_ROWS>, _128>;
using Threads = Layout<Shape<_2, _128>, Stride<_128, _1>>;  // neighbours lie side by side in a row
constexpr int HELD = TILE_ROWS / 2;
static_assert(COLUMNS % 8 == 0 && TILE_ROWS % 2 == 0, "rows are whole vectors, and tiles whole rounds of threads");

__device__ __forceinline__ float gated(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// A word holds two bf16. Each is the upper half of an f32, so widening it is a shift or a mask.
__device__ __forceinline__ unsigned gated_pair(unsigned gate, unsigned up) {
  const __nv_bfloat162_raw rounded =
      __floats2bfloat162_rn(gated(__uint_as_float(gate << 16), __uint_as_float(up << 16)),
                            gated(__uint_as_float(gate & 0xFFFF0000u), __uint_as_float(up & 0xFFFF0000u)));
  return rounded.x | unsigned(rounded.y) << 16;
}

__global__ __launch_bounds__(256) void swiglu(uint4* __restrict__ out, const uint4* __restrict__ gate,
                                              const uint4* __restrict__ up, int rows) {
  const auto extents = make_shape(rows, COLUMNS / 8);
  // A 64-bit pitch, since a matrix may hold more than 2^31 vectors.
  const auto layout = make_layout(extents, make_stride(int64_t{COLUMNS / 8}, _1{}));

  // This thread's share of this block's tile: HELD vectors, down one column.
  const auto share = [](auto matrix) {
    const auto tile = local_tile(matrix, BlockTile{}, make_coord(int(blockIdx.x), int(blockIdx.y)));
    return local_partition(tile, Threads{}, int(threadIdx.x));
  };
  const auto my_gate = share(make_tensor(make_gmem_ptr(gate), layout));
  const auto my_up = share(make_tensor(make_gmem_ptr(up), layout));
  auto my_out = share(make_tensor(make_gmem_ptr(out), layout));
  const auto places = share(make_identity_tensor(extents));
  static_assert(decltype(size(my_out))::value == HELD);

  // All loads are issued before the first use.
  auto gates = make_tensor<uint4>(Shape<Int<HELD>>{}), ups = make_tensor<uint4>(Shape<Int<HELD>>{});
  CUTE_UNROLL
  for (int step = 0; step < HELD; step++) {
    const bool inside = elem_less(places(step), extents);
    gates(step) = inside ? my_gate(step) : uint4{};
    ups(step) = inside ? my_up(step) : uint4{};
  }

  CUTE_UNROLL
  for (int step = 0; step < HELD; step++) {
    const uint4 g = gates(step), u = ups(step);
    const uint4 result = {gated_pair(g.x, u.x), gated_pair(g.y, u.y), gated_pair(g.z, u.z), gated_pair(g.w, u.w)};
    if (elem_less(places(step), extents)) my_out(step) = result;
  }
}
