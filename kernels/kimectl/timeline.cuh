// Markers for `kimectl profile --timeline`, which compiles a kernel again with KIMECTL_TIMELINE defined.
// Without that macro they leave no code. docs/timeline.md says how to use them.
//
// TIMELINE_PARAMETER              follows the kernel's last parameter, with no comma
// TIMELINE_START();               is the kernel's first statement; it records each warp's start and end
// TIMELINE_ROLE("name");          names what this warp is for
// TIMELINE_PHASE("name");         ends the warp's phase, and begins another
// TIMELINE_SPAN("name", call);    interrupts the phase for the length of a statement
// TIMELINE_WAIT(call);            adds a statement's cycles to the phase's waiting, and stores nothing
#pragma once

#ifndef KIMECTL_TIMELINE

#define TIMELINE_PARAMETER
#define TIMELINE_START() ((void)0)
#define TIMELINE_ROLE(name) ((void)0)
#define TIMELINE_PHASE(name) ((void)0)
#define TIMELINE_SPAN(name, ...) __VA_ARGS__
#define TIMELINE_WAIT(...) __VA_ARGS__

#else

// Each launch has memory of its own, with a column for each warp, so no atomic is needed. A warp's first lane
// writes records of four words down its column. kimectl/profile/timeline/records.py reads them:
//
//   row 0, the start    1                     cycles  nanoseconds  multiprocessor
//   row 1, the end      the next free place   cycles  nanoseconds  cycles spent waiting so far
//   later rows          the marker's number   cycles  0            cycles spent waiting so far
//
// The state is in PTX registers that the start declares by name. Any inlined function can therefore have markers
// with no further argument. Only `place` and `waited` change, and no marker branches, which would serialise wgmma.
// No name here is in capitals, since users' macros are.
namespace kimectl_timeline {

enum Kind { role, phase, span, resume };
constexpr unsigned silent = ~0u;          // the place of a thread that records nothing
constexpr unsigned farthest = 1u << 30;   // a place stops growing here, and so never wraps round

struct Moment { unsigned cycles, waited; };

__device__ __forceinline__ Moment now() {
  Moment moment;
  asm volatile("mov.u32 %0, %%clock; mov.u32 %1, kimectl_waited;" : "=r"(moment.cycles), "=r"(moment.waited)::"memory");
  return moment;
}

__device__ __forceinline__ unsigned nanoseconds() {
  unsigned time;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
  return time;
}

// Every store goes through this, and `limit` counts the launch's records.
__device__ __forceinline__ void store(unsigned place, unsigned first, unsigned cycles, unsigned time, unsigned last) {
  asm volatile(
      "{ .reg .pred fits; .reg .u64 address;\n"
      "setp.lt.u32 fits, %0, kimectl_limit;\n"
      "mad.wide.u32 address, %0, 16, kimectl_records;\n"
      "@fits st.global.v4.u32 [address], {%1, %2, %3, %4}; }" ::"r"(place), "r"(first), "r"(cycles), "r"(time), "r"(last)
      : "memory");
}

__device__ __forceinline__ unsigned next_place() {
  unsigned place;
  asm volatile(
      "{ .reg .pred near; mov.u32 %0, kimectl_place; setp.lt.u32 near, %0, %1;\n"
      "@near add.u32 kimectl_place, kimectl_place, kimectl_columns; }" : "=r"(place) : "n"(farthest));
  return place;
}

// Eight bytes of a name.
template <int size> __device__ constexpr unsigned long long word(const char (&name)[size], int at, int bytes = 8) {
  static_assert(size > 1 && size <= 49, "a timeline marker's name has 1 to 48 bytes");
  return at >= size || !bytes ? 0 : (unsigned char)name[at] + (word(name, at + 1, bytes - 1) << 8);
}

__device__ constexpr unsigned long long mix(unsigned long long hash, unsigned long long word) {
  return (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15ull;
}

// A marker's number is a hash. A comment in the PTX gives its name, as numbers, so that any character may be in it.
template <Kind kind, unsigned long long w0, unsigned long long w1, unsigned long long w2, unsigned long long w3,
          unsigned long long w4, unsigned long long w5>
__device__ __forceinline__ void mark(Moment moment) {
  constexpr unsigned number = mix(mix(mix(mix(mix(mix(mix(0, kind + 1), w0), w1), w2), w3), w4), w5) >> 33;
  asm volatile("// kimectl marker %0 %1 %2 %3 %4 %5 %6 %7"
               ::"n"(number), "n"(int(kind)), "n"(w0), "n"(w1), "n"(w2), "n"(w3), "n"(w4), "n"(w5));
  store(next_place(), number, moment.cycles, 0, moment.waited);
}

// `columns` is a power of two. Counting back from the last block, one in 2^`shift` is recorded.
struct Warp {
  unsigned columns;

  __device__ __forceinline__ Warp(unsigned long long records, unsigned columns, unsigned limit, unsigned shift)
      : columns(columns) {
    asm volatile(".reg .u64 kimectl_records; .reg .u32 kimectl_columns, kimectl_limit, kimectl_place, kimectl_waited;\n"
                 "mov.u32 kimectl_waited, 0;");
    const unsigned cycles = now().cycles, time = nanoseconds();
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned later = gridDim.x * gridDim.y * gridDim.z - 1 - block;
    const unsigned column = (later >> shift) * ((blockDim.x * blockDim.y * blockDim.z + 31) / 32) + thread / 32;
    const bool writes = thread % 32 == 0 && later >> shift << shift == later && column < columns;
    asm volatile("mov.u64 kimectl_records, %0; mov.u32 kimectl_columns, %1; mov.u32 kimectl_limit, %2; mov.u32 kimectl_place, %3;"
                 ::"l"(records), "r"(columns), "r"(limit), "r"(writes ? 2 * columns + column : silent));
    unsigned multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    store(writes ? column : silent, 1, cycles, time, multiprocessor);
  }

  __device__ __forceinline__ ~Warp() {
    const Moment moment = now();
    const unsigned time = nanoseconds(), place = next_place();
    store(place == silent ? silent : columns + (place & (columns - 1)), place, moment.cycles, time, moment.waited);
  }
};

__device__ __forceinline__ void begin_waiting() {
  asm volatile("sub.u32 kimectl_waited, kimectl_waited, %0;" ::"r"(now().cycles) : "memory");
}
__device__ __forceinline__ void end_waiting() {
  asm volatile("add.u32 kimectl_waited, kimectl_waited, %0;" ::"r"(now().cycles) : "memory");
}

}  // namespace kimectl_timeline

#define KIMECTL_MARK(kind, name, moment)                                                                           \
  kimectl_timeline::mark<kimectl_timeline::kind, kimectl_timeline::word(name, 0), kimectl_timeline::word(name, 8), \
                         kimectl_timeline::word(name, 16), kimectl_timeline::word(name, 24),                       \
                         kimectl_timeline::word(name, 32), kimectl_timeline::word(name, 40)>(moment)

#define TIMELINE_PARAMETER \
  , unsigned long long kimectl_records, unsigned kimectl_columns, unsigned kimectl_limit, unsigned kimectl_shift
#define TIMELINE_START() const kimectl_timeline::Warp kimectl_warp(kimectl_records, kimectl_columns, kimectl_limit, kimectl_shift)
#define TIMELINE_ROLE(name) KIMECTL_MARK(role, name, kimectl_timeline::now())
#define TIMELINE_PHASE(name) KIMECTL_MARK(phase, name, kimectl_timeline::now())

// Both records are stored afterwards, since a fence in the statement would wait for an earlier store.
#define TIMELINE_SPAN(name, ...)                                             \
  do {                                                                       \
    const kimectl_timeline::Moment kimectl_before = kimectl_timeline::now(); \
    __VA_ARGS__;                                                             \
    const kimectl_timeline::Moment kimectl_after = kimectl_timeline::now();  \
    KIMECTL_MARK(span, name, kimectl_before);                                \
    KIMECTL_MARK(resume, name, kimectl_after);                               \
  } while (0)

#define TIMELINE_WAIT(...)             \
  do {                                 \
    kimectl_timeline::begin_waiting(); \
    __VA_ARGS__;                       \
    kimectl_timeline::end_waiting();   \
  } while (0)

#endif
