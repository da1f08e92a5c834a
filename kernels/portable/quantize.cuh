// Moves rows of a quantised weight between the device's blocks and its small form, or quantises them from
// a float matrix of any type and strides, to the same bits as kimectl/tensorio/quantize.py.
//
// TEAM threads share one group of one row. Each of them is a lane of every (TEAM / 4)th span.
#pragma once
#include "common/any_type.cuh"
#include "common/blocks.cuh"

constexpr u32 SMALL_FORM_FLIP = CODE_BITS == 8 && !has_zeros() ? CODE_BIAS : 0;  // its int8 is two's complement

// `value` is within the codes' range.
DEVICE u32 nearest_code(f32 value) {
  if constexpr (!FLOAT_CODES) return __float2int_rn(value) + CODE_BIAS;
  // Ties go to the even code. Older GPUs have no instruction for either type.
  constexpr int MANTISSA = CODE_BITS == 4 ? 1 : 3, BIAS = CODE_BITS == 4 ? 1 : 7, DROPPED = 23 - MANTISSA;
  const f32 steps = fabsf(value) * (1 << (BIAS - 1 + MANTISSA));  // of the subnormal codes
  const u32 bits = __float_as_uint(fabsf(value));
  const u32 normal = ((bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA);
  return __float_as_uint(value) >> 31 << (CODE_BITS - 1) | (steps < 1 << MANTISSA ? __float2int_rn(steps) : normal);
}

// One thread's share of a group.
struct Share {
  Blocks weight;
  int row, columns, group, member;

  DEVICE int lane() const { return member % 4; }

  template <class Visit> DEVICE void each_span(int start, int end, Visit visit) const {
    for (int column = start + member / 4 * SPAN; column < end; column += TEAM / 4 * SPAN) visit(column);
  }
  template <class Visit> DEVICE void each_span(Visit visit) const { each_span(group * GROUP, (group + 1) * GROUP, visit); }

  // `code(column)` is as the blocks hold it. The last group also fills the padding after it.
  template <class Code> DEVICE void write(Scale scale, Code code, Scale zero = {}) const {
    const int end = (group + 1) * GROUP;
    const int padded_end = end == columns ? ceil_div(columns, BLOCK_COLUMNS) * BLOCK_COLUMNS : end;
    each_span(group * GROUP, padded_end, [&](int column) {
      Octet octet = {};
#pragma unroll
      for (int i = 0; i < 8; i++) octet.put(i, column < end ? code(column + Octet::column(lane(), i)) : CODE_BIAS);
      weight.octet(row, column, lane()) = octet;
      if (lane() == 0 && column % SCALE_COLUMNS == 0) weight.scale(row, column) = column < end ? scale : Scale{};
      if constexpr (has_zeros())
        if (lane() == 0 && column % SCALE_COLUMNS == 0) weight.zero(row, column) = zero;
    });
  }

  DEVICE Scale& small_scale(u8* small) const { return reinterpret_cast<Scale*>(small + columns / 8 * CODE_BITS)[group]; }
  DEVICE Scale& small_zero(u8* small) const { return (&small_scale(small))[columns / GROUP]; }

  DEVICE void pack(u8* small) const {
    write(small_scale(small), [&](int column) -> u32 {
      if constexpr (CODE_BITS == 4) return small[column / 2] >> column % 2 * 4 & 15;
      else return small[column] ^ SMALL_FORM_FLIP;
    }, has_zeros() ? small_zero(small) : Scale{});
  }

  DEVICE void unpack(u8* small) const {
    if (member == 0) small_scale(small) = weight.scale(row, group * GROUP);
    if constexpr (has_zeros())
      if (member == 0) small_zero(small) = weight.zero(row, group * GROUP);
    each_span([&](int start) {
      const Octet octet = weight.octet(row, start, lane());
#pragma unroll
      for (int i = 0; i < 8; i += 8 / CODE_BITS) {
        const int column = start + Octet::column(lane(), i);
        if constexpr (CODE_BITS == 4) small[column / 2] = octet[i] | octet[i + 1] << 4;
        else small[column] = octet[i] ^ SMALL_FORM_FLIP;
      }
    });
  }

  // With `faulty`, it only reports values that are not finite.
  template <class Value> DEVICE void quantize(Value value, int* faulty) const {
    u32 most = 0;  // magnitudes sort as their bits do, with NaN last
    each_span([&](int start) {
#pragma unroll
      for (int i = 0; i < 8; i++) most = max(most, __float_as_uint(value(start + Octet::column(lane(), i))) & 0x7FFFFFFF);
    });
    if (faulty) {
      if (most >= 0x7F800000) *faulty = 1;
      return;
    }
    const u32 team = ~0u >> (32 - TEAM) << threadIdx.x % 32 / TEAM * TEAM;
    if constexpr (has_zeros()) return quantize_unsigned(value, team);
    for (int distance = 1; distance < TEAM; distance *= 2) most = max(most, __shfl_xor_sync(team, most, distance));
    const Scale scale = narrow<Scale>(__fdiv_rn(fminf(__uint_as_float(most), f32(CEILING)), LARGEST_CODE));
    write(scale, [&](int column) {
      const f32 ratio = widen(scale) == 0 ? 0 : __fdiv_rn(value(column), widen(scale));
      return nearest_code(fmaxf(-LARGEST_CODE, fminf(ratio, LARGEST_CODE)));
    });
  }

  template <class Value> DEVICE void quantize_unsigned(Value given, u32 team) const {
    const auto value = [&](int column) { return fmaxf(-f32(CEILING), fminf(given(column), f32(CEILING))); };
    f32 below = 0, above = 0;
    each_span([&](int start) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const f32 each = value(start + Octet::column(lane(), i));
        below = fmaxf(below, -each), above = fmaxf(above, each);
      }
    });
    for (int distance = 1; distance < TEAM; distance *= 2) {
      below = fmaxf(below, __shfl_xor_sync(team, below, distance));
      above = fmaxf(above, __shfl_xor_sync(team, above, distance));
    }
    const Scale scale = narrow<Scale>(__fdiv_rn(fabsf(below), LARGEST_CODE) + __fdiv_rn(fabsf(above), LARGEST_CODE));
    const auto steps = [&](f32 each) { return widen(scale) == 0 ? 0 : __float2int_rn(__fdiv_rn(each, widen(scale))); };
    const int zero = min(steps(below), LARGEST_CODE);
    write(scale, [&](int column) -> u32 { return max(0, min(steps(value(column)) + zero, LARGEST_CODE)); },
          narrow<Scale>(f32(zero)));
  }
};

// Row 0 of `logical` is row `first` of the weight.
DEVICE void transfer(void* logical, int dtype, i64 row_stride, i64 column_stride, Blocks weight, int columns, int first,
                     int count, int mode, int* faulty) {
  const u64 team = (u64(blockIdx.x) * THREADS + threadIdx.x) / TEAM;
  const i64 row = team / (columns / GROUP);
  if (row >= count) return;
  const Share share{weight, int(first + row), columns, int(team % (columns / GROUP)), int(threadIdx.x % TEAM)};
  if (dtype == SMALL_FORM) {
    u8* const small = static_cast<u8*>(logical) + row * row_stride;
    if (mode == PACK) share.pack(small);
    if (mode == UNPACK) share.unpack(small);
    return;
  }
  const auto value = [&](int column) {
    const i64 index = row * row_stride + column * column_stride;
    if (dtype == DTYPE) return widen(static_cast<const Element*>(logical)[index]);
    return widen(narrow<Element>(read_element(logical, dtype, index)));
  };
  share.quantize(value, mode == CHECK ? faulty : nullptr);
}
