// A convolution in which each channel has one filter of its own, over one or two spatial axes.
//
// A thread computes RUN channels of a tile of ROWS x PIXELS outputs. It walks down the lines of the image under
// that tile, with AHEAD lines' loads in flight, so each pixel is loaded and widened once for all its taps.
// LANES neighbouring threads cover a block's slice of the channels, whose filters lie in shared memory.
// Every tile adds an output's taps in the same order.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

using H = Image::H;
using W = Image::W;
constexpr int SLICE = LANES * RUN, SLICES = ceil_div(CHANNELS, SLICE), TEAMS = THREADS / LANES;
constexpr int LINES = (ROWS - 1) * H::STRIDE + (H::TAPS - 1) * H::DILATION + 1;
constexpr int SPAN = (PIXELS - 1) * W::STRIDE + (W::TAPS - 1) * W::DILATION + 1;

// A thread's channels lie in fours, and a warp's fours side by side.
constexpr int FOUR = RUN < 4 ? RUN : 4;
using Filters = f32[Image::TAPS][RUN / FOUR][LANES][FOUR];
using Line = Vector<Element, RUN>[SPAN];

// The tap of a tile's `output` that lies over its `place`, or -1.
template <class Axis> DEVICE constexpr int tap_over(int place, int output) {
  const int distance = place - output * Axis::STRIDE;
  return distance >= 0 && distance % Axis::DILATION == 0 && distance / Axis::DILATION < Axis::TAPS
             ? distance / Axis::DILATION
             : -1;
}

// They are copied as they lie, which coalesces, and then put in order, so that no index needs a division.
DEVICE void load_filters(const Element* w, u32 slice, Filters& filters) {
  constexpr int WIDTH = RUN < 2 ? 1 : 4 / sizeof(Element), WORDS = SLICE * Image::TAPS / WIDTH;
  using Word = typename Access<WIDTH * sizeof(Element)>::Type;
  __shared__ __align__(4) Element copy[SLICE][Image::TAPS];
  const Word* const source = reinterpret_cast<const Word*>(w + i64(slice) * Image::TAPS) + threadIdx.x;
  const u32 count = min(CHANNELS - slice, u32(SLICE)) * Image::TAPS / WIDTH;
  Word words[ceil_div(WORDS, THREADS)] = {};
#pragma unroll
  for (int first = 0; first < WORDS; first += THREADS)
    if (first + threadIdx.x < count) words[first / THREADS] = source[first];
#pragma unroll
  for (int first = 0; first < WORDS; first += THREADS)
    if (first + threadIdx.x < WORDS) reinterpret_cast<Word*>(copy)[first + threadIdx.x] = words[first / THREADS];
  __syncthreads();

  constexpr int PARTS = THREADS / SLICE;
  const u32 local = threadIdx.x % SLICE, part = threadIdx.x / SLICE;
#pragma unroll
  for (int tap = 0; tap < Image::TAPS; tap += PARTS)
    if (part < PARTS && tap + part < Image::TAPS)
      filters[tap + part][local % RUN / FOUR][local / RUN][local % FOUR] = widen(copy[local][tap + part]);
  __syncthreads();
}

// `corner` is the tile's first pixel, which is at `top` and `left` and may lie in the padding. The loads that no
// tap uses are dead code.
DEVICE void load_line(const Element* corner, int top, int left, int number, Line& line) {
#pragma unroll
  for (int place = 0; place < SPAN; place++) {
    line[place] = {};
    if (H::inside(top + number) && W::inside(left + place)) line[place].read(corner + (i64(number) * W::SIZE + place) * CHANNELS);
  }
}

DEVICE void add_line(const Line& line, int number, const Filters& filters, f32 (&sums)[ROWS][PIXELS][RUN]) {
#pragma unroll
  for (int across = 0; across < W::TAPS; across++)
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const int down = tap_over<H>(number, row);
      if (down < 0) continue;
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const f32 weight = filters[down * W::TAPS + across][i / FOUR][threadIdx.x % LANES][i % FOUR];
#pragma unroll
        for (int pixel = 0; pixel < PIXELS; pixel++) {
          const f32 value = widen(line[pixel * W::STRIDE + across * W::DILATION][i]);
          sums[row][pixel][i] = fma(value, weight, sums[row][pixel][i]);
        }
      }
    }
}

DEVICE void channelwise(const Element* x, const Element* w, const Result& result, const Epilogue& epilogue) {
  allow_next_kernel();
  __shared__ __align__(16) Filters filters;
  const u32 slice = blockIdx.x % SLICES * SLICE, channel = slice + threadIdx.x % LANES * RUN, team = threadIdx.x / LANES;
  if (!W_CONSTANT) await_previous_kernel();
  load_filters(w, slice, filters);
  if (W_CONSTANT) await_previous_kernel();
  if (channel >= CHANNELS || team >= TEAMS) return;

  constexpr u32 DOWN = ceil_div(H::OUTPUTS, ROWS), ACROSS = ceil_div(W::OUTPUTS, PIXELS);
  const u32 tiles = u32(result.rows) / Image::OUTPUTS * (DOWN * ACROSS);
  for (u32 tile = blockIdx.x / SLICES * TEAMS + team; tile < tiles; tile += gridDim.x / SLICES * TEAMS) {
    const Point at = Image::unravel<1, DOWN, ACROSS>(tile);
    const int first_row = at.height * ROWS, first_pixel = at.width * PIXELS;
    const int top = H::input(first_row, 0), left = W::input(first_pixel, 0);
    const Element* const corner = x + ((i64(at.image) * H::SIZE + top) * W::SIZE + left) * CHANNELS + channel;
    const int first = (at.image * H::OUTPUTS + first_row) * W::OUTPUTS + first_pixel;

    Line lines[LINES];
    f32 sums[ROWS][PIXELS][RUN] = {};
    Epilogue::Operands<RUN> by_column;
#pragma unroll
    for (int step = 0; step < LINES + AHEAD; step++) {
      if (step < LINES) load_line(corner, top, left, step, lines[step]);
      if (step == LINES - 1) by_column = epilogue.load<RUN, false, BY_COLUMN>(first, channel, CHANNELS);
      // Without this, the compiler would hold all the filters in registers from tile to tile.
      asm volatile("" ::: "memory");
      if (step >= AHEAD) add_line(lines[step - AHEAD], step - AHEAD, filters, sums);
    }

#pragma unroll
    for (int row = 0; row < ROWS; row++)
#pragma unroll
      for (int pixel = 0; pixel < PIXELS; pixel++) {
        if (H::OUTPUTS % ROWS && first_row + row >= H::OUTPUTS) continue;
        if (W::OUTPUTS % PIXELS && first_pixel + pixel >= W::OUTPUTS) continue;
        const int place = first + row * W::OUTPUTS + pixel;
        const auto own = epilogue.load<RUN, false, BY_ROW | BY_BOTH>(place, channel, CHANNELS);
        const auto operands = Epilogue::merge(own, by_column, own);
        f32(&values)[RUN] = sums[row][pixel];
#pragma unroll
        for (int i = 0; i < RUN; i++) values[i] = Epilogue::apply(operands, i, values[i]);
        Output* const output = result.data + i64(first) * PITCH + channel;
        narrow_run<Output>(values).write(output + (i64(row) * W::OUTPUTS + pixel) * PITCH);
      }
  }
}
