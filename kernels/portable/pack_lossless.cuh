// Moves rows of a lossless weight between a logical matrix, of any float type and strides, and the device's layout.
//
// TEAM threads share a group, and each has one lane of one span. PACK and CHECK both add the spilled groups to the
// header's count. PACK leaves out the cells that the table has no room for.
#pragma once
#include "common/any_type.cuh"
#include "common/lossless.cuh"

namespace lossless {

constexpr int TEAM = 4 * SPANS, WINDOW = 15, MOST_POWER = 127, MOST_ESCAPES = 2;
constexpr int TRIED_POWERS = 16;

DEVICE int exponent_of(u32 value) { return value >> 7 & 0xFF; }

// One value, for a group's power.
struct Coded {
  u32 code, flips = 0;

  DEVICE Coded(u32 value, int power) {
    const int exponent = exponent_of(value), above = exponent - power;
    const u32 significand = value & 0x7F | 0x80, dropped = min(1 - above, 8);
    if ((value & 0x7FFF) == 0) {
      code = value;
    } else if (above >= 1 && above <= WINDOW) {
      code = value - (power << 7);
    } else if (above < 1 && exponent > 0 && significand % (1 << dropped) == 0) {
      code = value & 0x8000 | significand >> dropped;
    } else {
      // This exponent is right in its low three bits, once it is scaled.
      const int own = (above - 1 & 7) + 1;
      code = value & 0x807F | own << 7;
      flips = (own + power ^ exponent) << 7;
    }
  }
};

// A group's escapes. `fields` holds them only if they fit a trailer.
struct Escapes {
  u32 count = 0, fields = 0;

  DEVICE void add(Escapes more) {
    fields |= more.fields << ESCAPE_BITS * min(count, u32(MOST_ESCAPES));
    count += more.count;
  }
};

struct Member {
  int lane = threadIdx.x % 4, span = threadIdx.x % TEAM / 4;
  u32 team = (1u << TEAM) - 1 << threadIdx.x % 32 / TEAM * TEAM;
  u32 values[8];

  DEVICE bool leads() const { return threadIdx.x % TEAM == 0; }
  DEVICE int column(int index) const { return column_of(lane, 4 * span + index / 2) + index % 2; }

  // The least power whose window has the largest finite value. Only a spilled group has the power 0.
  DEVICE int top_power() const {
    int top = 0;
#pragma unroll
    for (u32 value : values) top = max(top, exponent_of(value) % 0xFF);
    for (int distance = 1; distance < TEAM; distance *= 2) top = max(top, __shfl_xor_sync(team, top, distance));
    return max(1, min(top - WINDOW, MOST_POWER));
  }

  DEVICE Escapes escapes(int power) const {
    Escapes found;
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (const u32 flips = Coded(values[i], power).flips) found.add({1, Escape::of(column(i), flips).bits});
    for (int distance = 1; distance < TEAM; distance *= 2)
      found.add({__shfl_xor_sync(team, found.count, distance), __shfl_xor_sync(team, found.fields, distance)});
    return found;
  }

  DEVICE void pack(const Weight& weight, int row, int start, bool writes) const {
    // Under an outlier's power too many small values escape. Under a lower one, the outlier does.
    int power = top_power();
    Escapes found = escapes(power);
#pragma unroll 1
    for (int tried = 1; found.count > MOST_ESCAPES && tried < TRIED_POWERS && power > 1; tried++) found = escapes(--power);
    const bool spills = found.count > MOST_ESCAPES;
    u32 cell = spills && leads() ? atomicAdd(&weight.header()->spills, 1u) + 1 : 0;
    cell = __shfl_sync(team, cell, 0, TEAM);
    if (!writes) return;

    u32 codes[4], nibbles = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 low = values[2 * i], high = values[2 * i + 1], pair = low | high << 16;
      codes[i] = spills ? pair & CODE_MASK : Coded(low, power).code | Coded(high, power).code << 16;
      nibbles |= to_nibbles(pair, i);
    }
    const Quad quad = Quad::of(codes);
#pragma unroll
    for (int i = 0; i < PLANES; i++) weight.word(row, start + span * SPAN, lane, i) = quad.words[i];
    if (leads()) weight.trailer(row, start) = spills ? Trailer::of(0, cell) : Trailer::of(power, found.fields);
    if (spills && weight.header()->has(cell)) *weight.header()->word(cell, span, lane) = nibbles;
  }
};

// Row 0 of `logical` is row `first` of the weight.
DEVICE void transfer(void* logical, int dtype, i64 row_stride, i64 column_stride, Weight weight, int columns, int first,
                     int count, int mode, int*) {
  const u64 group = (u64(blockIdx.x) * THREADS + threadIdx.x) / TEAM;
  const i64 row = group / ceil_div(columns, GROUP);
  if (row >= count) return;
  const int start = group % ceil_div(columns, GROUP) * GROUP;
  u16* const verbatim = static_cast<u16*>(logical);
  Member member;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int column = start + member.column(i);
    const i64 index = row * row_stride + column * column_stride;
    if (column >= columns) member.values[i] = 0;
    else if (mode == UNPACK) verbatim[index] = weight.pair(first + row, column - i % 2) >> i % 2 * 16;
    else member.values[i] = dtype == DTYPE ? verbatim[index] : narrow<bf16>(read_element(logical, dtype, index)).bits;
  }
  if (mode != UNPACK) member.pack(weight, first + row, start, mode == PACK);
}

}  // namespace lossless
