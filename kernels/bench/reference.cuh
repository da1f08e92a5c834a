// The kernels from which kimectl/verify/device_ops.py builds every op, in f64.
//
// They learn all shapes, strides and types at run time, and share no addressing with a plan's kernels.
// Every kernel loops over its work, so any number of blocks will do.
// Needs the constants AXES, OPERANDS, TILE and STEP, and is followed by the definition of `apply`.
#pragma once
#include "bench/elements.cuh"
#include "common/math.cuh"

// An elementwise op, by its number.
DEVICE f64 apply(int number, const f64 (&x)[OPERANDS]);

// Some of a tensor's axes, innermost first, counted through as if they were one.
struct Walk {
  i64 rank, extents[AXES], strides[AXES];

  // Inlined at each use, this and the reads would take several times as long to compile.
  __device__ __noinline__ i64 offset(i64 index) const {
    i64 sum = 0;
#pragma unroll 1
    for (int axis = 0; axis + 1 < rank; axis++) {
      sum += index % extents[axis] * strides[axis];
      index /= extents[axis];
    }
    return sum + index * strides[rank - 1];
  }
};

// A batch of matrices. With no data, every element is `number`.
struct Operand {
  void* data;
  i64 dtype;
  f64 number;
  Walk batch, rows, columns;

  __device__ __noinline__ f64 read(i64 offset) const { return data ? read_any(data, dtype, offset) : number; }
  DEVICE void write(i64 offset, f64 value) const { write_element(data, dtype, offset, value); }
};

struct Work {
  i64 op, batch, rows, columns, depth;
  Operand result, given[OPERANDS];
};

// result[i] = op(given[0][i], given[1][i], ...), for `depth` operands. All walk `rows`.
extern "C" __global__ void map(const __grid_constant__ Work work) {
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < work.rows; i += i64(gridDim.x) * blockDim.x) {
    f64 values[OPERANDS] = {};
#pragma unroll
    for (int each = 0; each < OPERANDS; each++)
      if (each < work.depth) values[each] = work.given[each].read(work.given[each].rows.offset(i));
    work.result.write(work.result.rows.offset(i), apply(work.op, values));
  }
}

// result[row] = the sum of given[0][row, :], or its maximum if `op` is set. A warp takes a row.
extern "C" __global__ void reduce(const __grid_constant__ Work work) {
  const Operand& x = work.given[0];
  const auto join = [&](f64 a, f64 b) { return work.op ? op::maximum(a, b) : a + b; };
  const i64 warps = i64(gridDim.x) * blockDim.x / 32;
  for (i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; row < work.rows; row += warps) {
    f64 total = work.op ? -__longlong_as_double(0x7FF0000000000000) : 0;
    const i64 start = x.rows.offset(row);
    for (i64 column = threadIdx.x % 32; column < work.columns; column += 32)
      total = join(total, x.read(start + x.columns.offset(column)));
    for (int distance = 16; distance; distance /= 2) total = join(total, __shfl_xor_sync(~0u, total, distance));
    if (threadIdx.x % 32 == 0) work.result.write(work.result.rows.offset(row), total);
  }
}

// result[n, i, j] += the sum over k of given[0][n, i, k] * given[1][n, j, k], where the result is f64.
// A block has STEP by STEP threads. The blocks along the grid's y divide k among them.
extern "C" __global__ void __launch_bounds__(STEP * STEP) contract(const __grid_constant__ Work work) {
  constexpr int SHARE = TILE / STEP;
  __shared__ f64 panels[2][STEP][TILE + 1];
  const int near = threadIdx.x % STEP, far = threadIdx.x / STEP;
  const i64 down = (work.rows + TILE - 1) / TILE, across = (work.columns + TILE - 1) / TILE;
  for (i64 tile = blockIdx.x; tile < work.batch * down * across; tile += gridDim.x) {
    const i64 matrix = tile / (down * across);
    const i64 first[2] = {tile % down * TILE, tile / down % across * TILE}, ends[2] = {work.rows, work.columns};
    i64 starts[2][SHARE];  // of the rows that this thread loads; -1 past the end
#pragma unroll
    for (int side = 0; side < 2; side++)
#pragma unroll
      for (int i = 0; i < SHARE; i++) {
        const Operand& x = work.given[side];
        const i64 row = first[side] + far + STEP * i;
        starts[side][i] = row < ends[side] ? x.batch.offset(matrix) + x.rows.offset(row) : -1;
      }

    f64 sums[SHARE][SHARE] = {};
    for (i64 k = i64(blockIdx.y) * STEP; k < work.depth; k += i64(gridDim.y) * STEP) {
      const int depth = min(work.depth - k, i64(STEP));
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const i64 along = work.given[side].columns.offset(k + near);
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
          const bool inside = near < depth && starts[side][i] >= 0;
          panels[side][near][far + STEP * i] = inside ? work.given[side].read(starts[side][i] + along) : 0;
        }
      }
      __syncthreads();
#pragma unroll 4
      for (int step = 0; step < depth; step++)
#pragma unroll
        for (int i = 0; i < SHARE; i++)
#pragma unroll
          for (int j = 0; j < SHARE; j++)
            sums[i][j] = fma(panels[0][step][far + STEP * i], panels[1][step][near + STEP * j], sums[i][j]);
      __syncthreads();
    }

    const Operand& y = work.result;
    f64* const results = static_cast<f64*>(y.data) + y.batch.offset(matrix);
#pragma unroll
    for (int i = 0; i < SHARE; i++)
#pragma unroll
      for (int j = 0; j < SHARE; j++) {
        const i64 row = first[0] + far + STEP * i, column = first[1] + near + STEP * j;
        if (row < work.rows && column < work.columns)
          atomicAdd(results + y.rows.offset(row) + y.columns.offset(column), sums[i][j]);
      }
  }
}

// result[row, :] = given[1][given[0][row], :], or NaN where the table, of `depth` rows, has no such row.
extern "C" __global__ void gather(const __grid_constant__ Work work) {
  const Operand &ids = work.given[0], &table = work.given[1];
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < work.rows * work.columns; i += i64(gridDim.x) * blockDim.x) {
    const f64 id = ids.read(ids.rows.offset(i / work.columns));
    const bool inside = id >= 0 && id < work.depth;
    work.result.write(i, inside ? table.read(table.rows.offset(id) + table.columns.offset(i % work.columns)) : nan(""));
  }
}

// result[given[0][row], :] = given[1][row, :], for the rows whose place is not negative.
extern "C" __global__ void scatter(const __grid_constant__ Work work) {
  const Operand &places = work.given[0], &x = work.given[1], &y = work.result;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < work.rows * work.columns; i += i64(gridDim.x) * blockDim.x) {
    const i64 row = i / work.columns, column = i % work.columns, place = places.read(places.rows.offset(row));
    if (place >= 0) y.write(y.rows.offset(place) + y.columns.offset(column), x.read(x.rows.offset(row) + x.columns.offset(column)));
  }
}

// What one query sees: the rows of k and v from `first` to before `stop`. `key` is the place of `first` in the
// bias and the mask, and `batch` and `query` are its own.
struct Sight { i64 first, stop, batch, query, key; };

// A warp takes one head of one query through its keys. q, k and v are dense f64, [rows, heads, depth], and their
// `number`s hold the scale, the cap, and the least bias whose sum is rounded to f32. `batch` counts q's heads, and
// `op` those of k. `columns` counts the queries of the bias and the mask, whose rows walk heads and then queries.
extern "C" __global__ void attend(const __grid_constant__ Work work) {
  const auto& [queries, keys, values, sights, bias, mask] = work.given;
  const auto dense = [&](const Operand& each, i64 head) { return static_cast<const f64*>(each.data) + head * work.depth; };
  const int lane = threadIdx.x % 32;
  const f64 lowest = -__longlong_as_double(0x7FF0000000000000), cap = keys.number;
  for (i64 i = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; i < work.rows * work.batch; i += i64(gridDim.x) * blockDim.x / 32) {
    const i64 head = i % work.batch, shared = head / (work.batch / work.op);
    const Sight sight = static_cast<const Sight*>(sights.data)[i / work.batch];
    const auto at = [&](const Operand& each, i64 key) {
      if (!each.data) return each.number;
      return each.read(each.batch.offset(sight.batch) + each.rows.offset(head * work.columns + sight.query) + each.columns.offset(key));
    };
    f64 peak = lowest, total = 0, sums[HEAD / 32] = {};
    for (i64 row = sight.first; row < sight.stop; row++) {
      const i64 key = sight.key + row - sight.first;
      if (at(mask, key) == 0) continue;
      f64 score = 0;
      for (int d = lane; d < work.depth; d += 32) score += dense(queries, i)[d] * dense(keys, row * work.op + shared)[d];
      for (int distance = 16; distance; distance /= 2) score += __shfl_xor_sync(~0u, score, distance);
      score *= queries.number;
      score = (cap ? cap * tanh(score / cap) : score) + at(bias, key);
      if (fabs(at(bias, key)) >= values.number) score = f32(score);
      if (score == lowest) continue;
      const f64 higher = op::maximum(score, peak), kept = exp(peak - higher), share = exp(score - higher);
      peak = higher, total = total * kept + share;
#pragma unroll
      for (int part = 0; part < HEAD / 32; part++)
        if (const int d = part * 32 + lane; d < work.depth) sums[part] = sums[part] * kept + share * dense(values, row * work.op + shared)[d];
    }
#pragma unroll
    for (int part = 0; part < HEAD / 32; part++)
      if (const int d = part * 32 + lane; d < work.depth) work.result.write(i * work.depth + d, total == 0 ? 0 : sums[part] / total);
  }
}
