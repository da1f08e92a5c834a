// What verification needs on the device: random data and comparisons; and for timing, a plain read and a tick.
// Every kernel loops over its data, so any grid will do.
#include "bench/elements.cuh"

DEVICE i64 first_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE i64 index_stride() { return i64(gridDim.x) * blockDim.x; }

// Normal values, or with `folded` their magnitudes, scaled and then shifted.
extern "C" __global__ void fill(void* data, int dtype, i64 count, u64 seed, f32 shift, f32 scale, int folded) {
  for (i64 index = first_index(); index < count; index += index_stride()) {
    u64 bits = seed + index * 0x9E3779B97F4A7C15;  // SplitMix64, then Box and Muller's transform
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    bits ^= bits >> 31;
    const f32 normal = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f)) * cospif(u32(bits) * 0x1p-31f);
    write_element(data, dtype, index, shift + scale * (folded ? fabsf(normal) : normal));
  }
}

enum Total { DIFFERENCE_SQUARES, REFERENCE_SQUARES, NOT_FINITE, POISONED, REFERENCE_NOT_FINITE, EXCESS, PEAK, TOTALS };

// Sums into `totals`, but for two maxima: EXCESS, by which a difference exceeds `slack` times its reference,
// and the reference's PEAK.
extern "C" __global__ void compare(const u8* result, const u8* reference, int dtype, i64 rows, i64 columns, i64 pitch,
                                   f64 slack, f64* totals) {
  const int size = with_any_type(dtype, [](auto sample) { return int(sizeof(sample)); });
  f64 mine[TOTALS] = {};
  for (i64 element = first_index(); element < rows * columns; element += index_stride()) {
    const i64 index = pitch == columns ? element : element / columns * pitch + element % columns;
    const f64 got = read_any(result, dtype, index), wanted = read_any(reference, dtype, index);
    if (!isfinite(wanted)) {
      mine[REFERENCE_NOT_FINITE]++;
    } else if (!isfinite(got)) {
      bool poisoned = true;
      for (int byte = 0; byte < size; byte++) poisoned &= result[index * size + byte] == 0xFF;
      mine[NOT_FINITE]++;
      mine[POISONED] += poisoned;
    } else {
      mine[DIFFERENCE_SQUARES] += (got - wanted) * (got - wanted);
      mine[REFERENCE_SQUARES] += wanted * wanted;
      mine[EXCESS] = fmax(mine[EXCESS], fabs(got - wanted) - slack * fabs(wanted));
      mine[PEAK] = fmax(mine[PEAK], fabs(wanted));
    }
  }
#pragma unroll
  for (int total = 0; total < TOTALS; total++) {
    f64 value = mine[total];
    for (int distance = 16; distance; distance /= 2) {
      const f64 other = __shfl_xor_sync(~0u, value, distance);
      value = total >= EXCESS ? fmax(value, other) : value + other;
    }
    if (threadIdx.x % 32 != 0 || value == 0) continue;
    // Positive doubles sort as their bits do.
    if (total >= EXCESS) atomicMax(reinterpret_cast<u64*>(totals + total), u64(__double_as_longlong(value)));
    else atomicAdd(totals + total, value);
  }
}

// Sets `*differs` unless `data` equals `other`, or holds only 0xFF where there is no other. Both are aligned alike.
extern "C" __global__ void differ(const u8* data, const u8* other, i64 bytes, f64* differs) {
  const i64 head = min(bytes, i64(-u64(data) % 16)), vectors = (bytes - head) / 16;
  for (i64 index = first_index(); index < vectors; index += index_stride()) {
    const uint4 a = reinterpret_cast<const uint4*>(data + head)[index];
    const uint4 b = other ? reinterpret_cast<const uint4*>(other + head)[index] : uint4{~0u, ~0u, ~0u, ~0u};
    if (a.x != b.x || a.y != b.y || a.z != b.z || a.w != b.w) *differs = 1;
  }
  for (i64 edge = first_index(); edge < bytes - 16 * vectors; edge += index_stride()) {
    const i64 index = edge < head ? edge : edge + 16 * vectors;
    if (data[index] != (other ? other[index] : 0xFF)) *differs = 1;
  }
}

// Reads each vector once. The store almost never happens, and keeps the loads from being removed.
extern "C" __global__ void read_through(const uint4* data, i64 vectors, u32* sink) {
  u32 mixed = 0;
#pragma unroll 8
  for (i64 index = first_index(); index < vectors; index += index_stride()) {
    const uint4 vector = __ldcs(data + index);
    mixed ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (mixed == 0x9E3779B9) *sink = mixed;
}

// An ordinary launch with next to no work, which parts the calls before and after it.
extern "C" __global__ void tick(u32* count) {
  if (threadIdx.x == 0) ++*count;
}
