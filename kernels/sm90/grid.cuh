// The schedule of one matrix, or of a series of matrices of one size.
#pragma once
#include "sm90/tile.cuh"

// The series. SCATTERED ones say where each row goes; the others' outputs lie one after another.
struct Single {
  static constexpr bool SCATTERED = false;
  static constexpr int count = 1;
  int steps;

  DEVICE Span span(int) const { return {0, steps}; }
};

struct Batch {
  static constexpr bool SCATTERED = false;
  int steps, count;

  DEVICE Span span(int) const { return {0, steps}; }
};

// One product's K, cut into `count` parts whose sums are stored apart.
struct Parts {
  static constexpr bool SCATTERED = false;
  int steps, count;

  DEVICE Span span(int part) const {
    const int chunk = ceil_div(steps, count), first = min(part * chunk, steps);
    return {first, min(chunk, steps - first)};
  }
};

template <class Series> struct Grid {
  static constexpr bool TABULATED = false;
  Series series;
  int rows;
  int row_tiles, column_tiles;  // counted in whole clusters
  int band;                     // row tiles that sweep the columns together, so that L2 holds their x
  // Of the count of tiles in a row that come one after another. Neighbouring blocks' requests for one line are
  // served as one, so they should share the operand that is not multicast.
  int run_log2;
  bool backwards;               // starts on the rows of x that the previous kernel left in L2
  bool shares_w;                // the whole series has one w
  u32 end;

  DEVICE Grid(Series series, int rows, int columns, int band, int run_log2, bool backwards, bool shares_w)
      : series(series),
        rows(rows),
        row_tiles((u32(rows) + TILE_M * CLUSTER_M - 1) / (TILE_M * CLUSTER_M)),
        column_tiles((u32(columns) + TILE_N * CLUSTER_N - 1) / (TILE_N * CLUSTER_N)),
        band(min(band, row_tiles)),
        run_log2(run_log2),
        backwards(backwards),
        shares_w(shares_w),
        end(series.count * row_tiles * column_tiles) {}

  DEVICE static constexpr bool trimmed() { return false; }

  DEVICE Tile tile(u32 index) const {
    if (backwards) index = end - 1 - index;
    const u32 group = SAME<Series, Single> ? 0 : quotient(index, row_tiles * column_tiles);
    index -= group * row_tiles * column_tiles;
    u32 sweep = 0, height = band;
    if (index >= band * column_tiles) {
      sweep = quotient(index, band * column_tiles);
      index -= sweep * band * column_tiles;
      height = min(band, row_tiles - int(sweep * band));
    }
    // Whole runs go down the band, and the narrower one after them too. One division serves either.
    const u32 whole = column_tiles >> run_log2 << run_log2;
    const bool narrow = index >= whole * height;
    const u32 dividend = narrow ? index - whole * height : index >> run_log2, divisor = narrow ? column_tiles - whole : height;
    const u32 major = quotient(dividend, divisor), minor = dividend - major * divisor;
    const int row = sweep * band + (narrow ? major : minor);
    const int along = narrow ? whole + minor : index + (major - dividend << run_log2);
    // Odd sweeps run backwards, and so start on the weights that the last one left in L2.
    const int column = sweep % 2 ? column_tiles - 1 - along : along;
    return Tile::of(row * CLUSTER_M * TILE_M, column * CLUSTER_N * TILE_N, group, rows, NO_END, series.span(group),
                    row_tiles == 1 && !shares_w);
  }

  DEVICE int output_row(int group, int row) const {
    if constexpr (Series::SCATTERED) return series.output_row(group, row);
    else return group * rows + row;
  }
  DEVICE int plane(int group) const { return group; }
  DEVICE bool boxed(const Tile&, int) const { return !Series::SCATTERED; }
};

// A grid that is launched at its bucket's rows, without the rows of tiles past the call's `live` ones. It keeps
// at least one, so that some block waits for the previous kernel.
template <class Whole> struct Trimmed : Whole {
  DEVICE static constexpr bool trimmed() { return true; }

  template <class Live> DEVICE Trimmed(const Whole& whole, Live live) : Whole(whole) {
    if (this->row_tiles == 1) return;
    // The shuffle shows the compiler that it is uniform.
    this->row_tiles = __shfl_sync(~0u, max(ceil_div(live(), TILE_M * CLUSTER_M), 1), 0);
    this->band = min(this->band, this->row_tiles);
    this->end = this->series.count * this->row_tiles * this->column_tiles;
  }
};
