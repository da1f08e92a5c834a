// Runs of elements along a row, moved with the widest access that their alignment allows.
#pragma once
#include "common/types.cuh"

template <int BYTES> struct Access { using Type = uint4; };
template <> struct Access<8> { using Type = uint2; };
template <> struct Access<4> { using Type = u32; };
template <> struct Access<2> { using Type = u16; };
template <> struct Access<1> { using Type = u8; };

// Elements stay packed in words until they are used, so that a load in flight holds few registers
// and nothing waits for it early.
template <class T, int COUNT> struct Vector {
  static constexpr int BYTES = COUNT * sizeof(T);
  using Bits = typename Access<sizeof(T)>::Type;
  using Whole = typename Access<BYTES>::Type;
  u32 words[ceil_div(BYTES, 4)];

  DEVICE T operator[](int index) const {
    T element;
    if constexpr (sizeof(T) >= 4) {
      memcpy(&element, words + index * sizeof(T) / 4, sizeof(T));
    } else {
      const Bits bits = words[index * sizeof(T) / 4] >> index * sizeof(T) % 4 * 8;
      memcpy(&element, &bits, sizeof(T));
    }
    return element;
  }

  // Elements must be put in rising order.
  DEVICE void put(int index, T element) {
    if constexpr (sizeof(T) >= 4) {
      memcpy(words + index * sizeof(T) / 4, &element, sizeof(T));
    } else {
      Bits bits;
      memcpy(&bits, &element, sizeof(T));
      const int word = index * sizeof(T) / 4, shift = index * sizeof(T) % 4 * 8;
      words[word] = shift ? words[word] | u32(bits) << shift : bits;
    }
  }

  DEVICE void read(const T* address) {
#pragma unroll
    for (int part = 0; part < BYTES / sizeof(Whole); part++) {
      const Whole whole = reinterpret_cast<const Whole*>(address)[part];
      if constexpr (BYTES < 4) words[0] = whole;
      else memcpy(words + part * 4, &whole, sizeof(Whole));
    }
  }

  DEVICE void write(T* address) const {
#pragma unroll
    for (int part = 0; part < BYTES / sizeof(Whole); part++) {
      Whole whole;
      memcpy(&whole, words + part * 4, sizeof(Whole));
      reinterpret_cast<Whole*>(address)[part] = whole;
    }
  }
};

// The sides along which an operand of a formula varies.
constexpr int BY_ROW = 1, BY_COLUMN = 2, BY_BOTH = 4, BY_ANY = 7;

// Another lane's run, if it is WANTED.
template <int WANTED, class T, int COUNT> DEVICE Vector<T, COUNT> shuffled(Vector<T, COUNT> run, int lane) {
  if constexpr (WANTED != 0)
#pragma unroll
    for (u32& word : run.words) word = __shfl_sync(~0u, word, lane);
  return run;
}

// Rows' starts and lengths are multiples of ALIGNMENT elements. With RAGGED, a run that passes the
// row's end repeats elements from inside it: an unconditional load can be shared and issued early.
template <int COUNT, int ALIGNMENT, bool RAGGED, class T>
DEVICE Vector<T, COUNT> load_run(const T* row, int column, int columns) {
  Vector<T, COUNT> run;
  if constexpr (ALIGNMENT % COUNT == 0) {
    run.read(row + (RAGGED ? min(u32(column), u32(columns - COUNT)) : column));
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) run.put(i, row[RAGGED ? min(u32(column) + i, u32(columns - 1)) : column + i]);
  }
  return run;
}

template <int ALIGNMENT, class T, int COUNT>
DEVICE void store_run(T* row, int column, int columns, const Vector<T, COUNT>& run) {
  if constexpr (ALIGNMENT % COUNT == 0) {
    if (u32(column) < u32(columns)) run.write(row + column);
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (u32(column) + i < u32(columns)) row[column + i] = run[i];
  }
}

template <class T, class Real, int COUNT> DEVICE Vector<T, COUNT> narrow_run(const Real (&values)[COUNT]) {
  Vector<T, COUNT> run;
  constexpr bool IN_PAIRS = SAME<Real, f32> && sizeof(T) == 2 && COUNT % 2 == 0;
#pragma unroll
  for (int i = 0; i < COUNT; i += IN_PAIRS ? 2 : 1) {
    if constexpr (!IN_PAIRS)
      run.put(i, narrow<T>(values[i]));
    else if constexpr (SAME<T, f16>)
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(run.words[i / 2]) : "f"(values[i + 1]), "f"(values[i]));
    else
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(run.words[i / 2]) : "f"(values[i + 1]), "f"(values[i]));
  }
  return run;
}

// Indexing by a run-time number would put the array in local memory.
template <class T, int COUNT> DEVICE T pick(const T (&options)[COUNT], int index) {
  T picked = options[0];
#pragma unroll
  for (int i = 1; i < COUNT; i++)
    if (i == index) picked = options[i];
  return picked;
}

// Each lane's value joined with those of all the lanes before it.
template <class Join> DEVICE int warp_scan(int value, u32 lane, Join join) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (lane >= distance) value = join(earlier, value);
  }
  return value;
}

// Whether a maximum takes `a` over `b`. NaN wins.
template <class T> DEVICE bool exceeds(T a, T b) { return a > b || a != a; }
