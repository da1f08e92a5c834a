// Convolutions and their gradients on the ordinary cores, for any geometry, type and layout.
// In f64 they are the reference that the tensor-core kernel is checked against.
//
// Each is a product for every group. A block gathers DEPTH terms of both factors at a time into shared memory,
// and each thread keeps 4 x 4 sums of a tile of TILE_ROWS x TILE_COLUMNS.
#pragma once
#include "common/overlap.cuh"
#include "common/result.cuh"

constexpr int DEPTH = 16, SIDE = 4, GROUP_FILTERS = FILTERS / GROUPS;

// In PyTorch's order or, with TILED, as portable/pack.cuh lays a filter out.
DEVICE Real filter_at(const Element* w, u64 filter, u32 channel, u32 tap) {
  if (!TILED) return widen(w[(filter * GROUP_CHANNELS + channel) * Image::TAPS + tap]);
  return widen(w[((u64(tap) * ceil_div(GROUP_CHANNELS, 64) + channel / 64) * FILTERS + filter) * 64 + channel % 64]);
}

// The image under a tap of an output's window. The pitches let its pixels overlap.
DEVICE Real image_at(const Element* x, int output, int tap, int channel) {
  const int row = Image::input_row(output, tap);
  if (row < 0) return 0;
  return widen(x[u32(row) / Image::W::SIZE * LINE_PITCH + u32(row) % Image::W::SIZE * PIXEL_PITCH + channel]);
}

// A product has `rows` x COLUMNS sums, over the terms from `begin` to `end`. A factor is ALONG its terms where
// those are its neighbours in memory.
struct Forward {
  static constexpr int COLUMNS = GROUP_FILTERS;
  static constexpr bool LEFT_ALONG = true, RIGHT_ALONG = true;
  const Element *x, *w;
  int rows;

  DEVICE u32 begin(int) const { return 0; }
  DEVICE u32 end(int) const { return Image::TAPS * GROUP_CHANNELS; }
  DEVICE Real left(int group, int row, u32 term) const {
    return image_at(x, row, term / GROUP_CHANNELS, group * GROUP_CHANNELS + term % GROUP_CHANNELS);
  }
  DEVICE Real right(int group, int column, u32 term) const {
    return filter_at(w, group * COLUMNS + column, term % GROUP_CHANNELS, term / GROUP_CHANNELS);
  }
  DEVICE static int2 corner(int, int group) { return {0, group * COLUMNS}; }
};

struct DataGradient {
  static constexpr int COLUMNS = GROUP_CHANNELS;
  static constexpr bool LEFT_ALONG = true, RIGHT_ALONG = false;
  const Element *dy, *w;
  int rows;

  DEVICE u32 begin(int) const { return 0; }
  DEVICE u32 end(int) const { return Image::TAPS * GROUP_FILTERS; }
  DEVICE Real left(int group, int row, u32 term) const {
    const i64 source = Image::output_row(row, term / GROUP_FILTERS);
    return source < 0 ? 0 : widen(dy[source * FILTERS + group * GROUP_FILTERS + term % GROUP_FILTERS]);
  }
  DEVICE Real right(int group, int column, u32 term) const {
    return filter_at(w, group * GROUP_FILTERS + term % GROUP_FILTERS, column, term / GROUP_FILTERS);
  }
  DEVICE static int2 corner(int, int group) { return {0, group * COLUMNS}; }
};

// Each part sums over its own `chunk` of dy's pixels. A tap takes TAP_PITCH columns, zero past its channels.
template <int TAP_PITCH> struct WeightGradient {
  static constexpr int COLUMNS = Image::TAPS * TAP_PITCH, rows = GROUP_FILTERS;
  static constexpr bool LEFT_ALONG = false, RIGHT_ALONG = false;
  const Element *x, *dy;
  i64 pixels, chunk;

  DEVICE u32 begin(int part) const { return min(part * chunk, pixels); }
  DEVICE u32 end(int part) const { return begin(part + 1); }
  DEVICE Real left(int group, int row, u32 term) const { return widen(dy[i64(term) * FILTERS + group * rows + row]); }
  DEVICE Real right(int group, u32 column, u32 term) const {
    const u32 channel = column % TAP_PITCH;
    return channel < GROUP_CHANNELS ? image_at(x, term, column / TAP_PITCH, group * GROUP_CHANNELS + channel) : 0;
  }
  DEVICE static int2 corner(int part, int group) { return {part * FILTERS + group * rows, 0}; }
};

template <int LINES, bool ALONG> struct Factor {
  Real terms[DEPTH][LINES + 1];

  template <class Read> DEVICE void gather(u32 first_line, u32 lines, u32 first_term, u32 end, Read read) {
#pragma unroll
    for (u32 pass = 0; pass < LINES * DEPTH / THREADS; pass++) {
      const u32 item = pass * THREADS + threadIdx.x;
      const u32 line = ALONG ? item / DEPTH : item % LINES, term = ALONG ? item % DEPTH : item / LINES;
      // Reading a nearby element in place of a branch keeps all the loads in flight together.
      const Real value = read(min(first_line + line, lines - 1), min(first_term + term, end - 1));
      terms[term][line] = first_term + term < end ? value : 0;
    }
  }
};

template <class Product> DEVICE void direct(const Product& product, const Result& result, const Epilogue& epilogue) {
  allow_next_kernel();
  constexpr u32 ACROSS = ceil_div(Product::COLUMNS, TILE_COLUMNS), LANES = TILE_COLUMNS / SIDE;
  static_assert(TILE_ROWS * TILE_COLUMNS == THREADS * SIDE * SIDE);
  __shared__ Factor<TILE_ROWS, Product::LEFT_ALONG> left;
  __shared__ Factor<TILE_COLUMNS, Product::RIGHT_ALONG> right;
  const u32 down = ceil_div(product.rows, TILE_ROWS), band = blockIdx.x / (ACROSS * GROUPS);
  const u32 group = blockIdx.x / ACROSS % GROUPS, part = band / down;
  const u32 first_row = band % down * TILE_ROWS, first_column = blockIdx.x % ACROSS * TILE_COLUMNS;
  auto row_of = [](int i) { return threadIdx.x / LANES + i * (THREADS / LANES); };
  auto column_of = [](int j) { return threadIdx.x % LANES + j * LANES; };
  await_previous_kernel();

  Real sums[SIDE][SIDE] = {};
  for (u32 first = product.begin(part), end = product.end(part); first < end; first += DEPTH) {
    left.gather(first_row, product.rows, first, end, [&](u32 row, u32 term) { return product.left(group, row, term); });
    right.gather(first_column, Product::COLUMNS, first, end,
                 [&](u32 column, u32 term) { return product.right(group, column, term); });
    __syncthreads();
#pragma unroll 4
    for (int term = 0; term < DEPTH; term++)
#pragma unroll
      for (int i = 0; i < SIDE; i++)
#pragma unroll
        for (int j = 0; j < SIDE; j++)
          sums[i][j] = fma(left.terms[term][row_of(i)], right.terms[term][column_of(j)], sums[i][j]);
    __syncthreads();
  }

  const int2 corner = Product::corner(part, group);
#pragma unroll
  for (int i = 0; i < SIDE; i++)
#pragma unroll
    for (int j = 0; j < SIDE; j++) {
      if (first_row + row_of(i) >= product.rows || first_column + column_of(j) >= Product::COLUMNS) continue;
      const int row = corner.x + first_row + row_of(i), column = corner.y + first_column + column_of(j);
      const Real value[] = {Epilogue::apply(epilogue.load<1, false>(row, column, result.columns), 0, sums[i][j])};
      result.store(row, column, narrow_run<Output>(value));
    }
}
