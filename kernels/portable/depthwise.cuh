// A convolution with small groups, or with BACKWARD its data gradient, on the ordinary cores.
//
// A block keeps its slice of the filters in shared memory. A thread computes a strip of PIXELS pixels along the
// width, so that it loads the pixels under their windows once for each line of taps.
#pragma once
#include "common/result.cuh"
#include "portable/depthwise_groups.cuh"

template <class Axis> struct Sides {
  static constexpr int SOURCE = BACKWARD ? Axis::OUTPUTS : Axis::SIZE, TARGET = BACKWARD ? Axis::SIZE : Axis::OUTPUTS;

  // The position that a tap reads, or -1.
  DEVICE static int source(int target, int tap) {
    if (BACKWARD) return Axis::output(target, tap);
    return Axis::inside(Axis::input(target, tap)) ? Axis::input(target, tap) : -1;
  }
};
using D = Sides<Image::D>;
using H = Sides<Image::H>;
using W = Sides<Image::W>;

// The SPAN pixels that a strip reads. A gradient's strips are whole strides, so all use the same taps.
struct Strip {
  using Axis = Image::W;
  static constexpr int REACH = (Axis::TAPS - 1) * Axis::DILATION, BEHIND = ceil_div(REACH, Axis::STRIDE);
  static constexpr int AHEAD = Axis::PADDING / Axis::STRIDE, PHASE = Axis::PADDING % Axis::STRIDE;
  static constexpr int SPAN =
      1 + (BACKWARD ? (PIXELS - 1 + PHASE) / Axis::STRIDE + BEHIND : (PIXELS - 1) * Axis::STRIDE + REACH);
  static_assert(!BACKWARD || PIXELS % Axis::STRIDE == 0);

  DEVICE static int first(int target) { return BACKWARD ? target / Axis::STRIDE + AHEAD - BEHIND : Axis::input(target, 0); }

  // Which of them a tap of one of its pixels reads, or -1.
  DEVICE static int place(int pixel, int tap) {
    if (!BACKWARD) return pixel * Axis::STRIDE + tap * Axis::DILATION;
    const int distance = pixel + PHASE - tap * Axis::DILATION + BEHIND * Axis::STRIDE;
    return distance % Axis::STRIDE ? -1 : distance / Axis::STRIDE;
  }
};

// A thread's channels lie in fours, and a warp's fours side by side.
constexpr int FOUR = RUN < 4 ? RUN : 4;
using Filters = f32[Image::TAPS][READ][RUN / FOUR][LANES][FOUR];

DEVICE void load_filters(const Element* w, u32 first, Filters& filters) {
  for (u32 item = threadIdx.x; item < SLICE * READ * Image::TAPS; item += THREADS) {
    const u32 tap = item % Image::TAPS, read = item / Image::TAPS % READ, local = item / Image::TAPS / READ;
    const u32 written = min(first + local, u32(WRITTEN_CHANNELS - 1));
    const i64 pair =
        BACKWARD ? i64(first_read(written, 0) + read) * WRITTEN + written % WRITTEN : i64(written) * READ + read;
    filters[tap][read][local % RUN / FOUR][local / RUN][local % FOUR] = widen(w[pair * Image::TAPS + tap]);
  }
}

// Adds one line of taps. `line` is at the thread's chunk of the first pixel in a line of the source.
DEVICE void add_line(const Element* line, int first, const Filters& filters, int first_tap, int chunk,
                     f32 (&sums)[PIXELS][RUN]) {
  // All indices are constants once the loops are unrolled. A long strip loads most of its pixels as it goes.
  Chunk pixels[Strip::SPAN] = {};
  bool loaded[Strip::SPAN] = {};
  auto load = [&](int place) {
    if (!loaded[place] && u32(first + place) < W::SOURCE) pixels[place].read(line + i64(first + place) * READ_CHANNELS);
    loaded[place] = true;
  };
#pragma unroll
  for (int place = 0; place < (Strip::SPAN < 10 ? Strip::SPAN : 10); place++) load(place);
#pragma unroll
  for (int tap = 0; tap < Image::W::TAPS; tap++)
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; pixel++) {
      const int place = Strip::place(pixel, tap);
      if (place < 0) continue;
      load(place);
#pragma unroll
      for (int step = 0; step < STEP; step++)
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          const f32 weight = filters[first_tap + tap][chunk * STEP + step][i / FOUR][threadIdx.x % LANES][i % FOUR];
          sums[pixel][i] = fma(read_for(pixels[place], i, step), weight, sums[pixel][i]);
        }
    }
}

DEVICE void depthwise(const Element* x, const Element* w, const Result& result, const Epilogue& epilogue) {
  allow_next_kernel();
  __shared__ __align__(16) Filters filters;
  const u32 slice = blockIdx.x % SLICES * SLICE, channel = slice + threadIdx.x % LANES * RUN, team = threadIdx.x / LANES;
  if (!W_CONSTANT) await_previous_kernel();
  load_filters(w, slice, filters);
  if (W_CONSTANT) await_previous_kernel();
  __syncthreads();
  if (channel >= WRITTEN_CHANNELS || team >= TEAMS) return;

  constexpr u32 STRIPS = ceil_div(W::TARGET, PIXELS);
  const u32 strips = result.rows / W::TARGET * STRIPS;
  for (u32 strip = blockIdx.x / SLICES * TEAMS + team; strip < strips; strip += gridDim.x / SLICES * TEAMS) {
    const Point at = Image::unravel<D::TARGET, H::TARGET, STRIPS>(strip);
    const int left = at.width * PIXELS;
    f32 sums[PIXELS][RUN] = {};
#pragma unroll 1
    for (u32 line = 0; line < Image::D::TAPS * Image::H::TAPS; line++) {
      const int d = D::source(at.depth, line / Image::H::TAPS), h = H::source(at.height, line % Image::H::TAPS);
      if ((d | h) < 0) continue;
      const Element* const start = x + i64((at.image * D::SOURCE + d) * H::SOURCE + h) * W::SOURCE * READ_CHANNELS;
#pragma unroll 1
      for (int chunk = 0; chunk < CHUNKS; chunk++)
        add_line(start + first_read(channel, chunk), Strip::first(left), filters, line * Image::W::TAPS, chunk, sums);
    }
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; pixel++) {
      if (W::TARGET % PIXELS && left + pixel >= W::TARGET) break;
      const int row = strip / STRIPS * W::TARGET + left + pixel;
      const auto operands = epilogue.load<RUN, false>(row, channel, result.columns);
#pragma unroll
      for (int i = 0; i < RUN; i++) sums[pixel][i] = Epilogue::apply(operands, i, sums[pixel][i]);
      result.store(row, channel, narrow_run<Output>(sums[pixel]));
    }
  }
}
