// Copies each window of an image into one row of COLUMNS elements: its taps' channels in turn, then zeros.
//
// Windows as large as their stride fold space into channels, and windows of one pixel only pad the channels.
// With PLANAR the image is [images][channels][pixels]. A thread writes RUN elements; where that is a whole row,
// the tap and the channel of each are constants.
#pragma once
#include "common/overlap.cuh"
#include "common/vector.cuh"

DEVICE Output converted(Element value) {
  Output result;
  if constexpr (SAME<Element, Output>) memcpy(&result, &value, sizeof(Output));
  else if constexpr (SAME<Element, f64> || SAME<Element, i32>) result = narrow<Output>(f64(widen(value)));
  else result = narrow<Output>(f32(widen(value)));
  return result;
}

DEVICE void space_to_depth(const Element* x, Output* y, int rows) {
  allow_next_kernel();
  constexpr u32 RUNS = COLUMNS / RUN;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 row = index / RUNS, column = index % RUNS * RUN;
  await_previous_kernel();
  if (index / RUNS >= rows) return;

  Vector<Element, RUN> run = {};
  if constexpr (!PLANAR && CHANNELS % RUN == 0) {
    const int source = Image::input_row(row, column / CHANNELS);
    if (source >= 0) run.read(x + i64(source) * CHANNELS + column % CHANNELS);
  } else {
    Element elements[RUN] = {};
    const i64 planes = i64(row / Image::OUTPUTS) * (CHANNELS - 1);
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const u32 tap = (column + i) / CHANNELS, channel = (column + i) % CHANNELS;
      const int source = tap < Image::TAPS ? Image::input_row(row, tap) : -1;
      if (source >= 0)
        elements[i] = x[PLANAR ? (planes + channel) * Image::PIXELS + source : i64(source) * CHANNELS + channel];
    }
#pragma unroll
    for (int i = 0; i < RUN; i++) run.put(i, elements[i]);
  }
  Vector<Output, RUN> result;
#pragma unroll
  for (int i = 0; i < RUN; i++) result.put(i, converted(run[i]));
  result.write(y + index * RUN);
}
