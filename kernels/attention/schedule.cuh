// Which queries attend to which keys, and the division of that work into tiles.
// Needs HEADS, KV_HEADS, PACKED, PAGE, LEFT and RIGHT (negative if unbounded), TILE_ROWS, TILE_KEYS, BAND and PAIRED.
//
// Queries and keys are counted from their own sequence's first, and so are tiles and blocks of keys. A
// sequence's bits therefore depend neither on its place nor on its neighbours.
#pragma once
#include "attention/pages.cuh"
#include "common/overlap.cuh"
#include "common/vector.cuh"

// TILE_ROWS queries of one head. The last tile of a sequence may reach past its end.
struct alignas(16) Tile {
  // Where the first and the last block of keys start. There is always one, if only of hidden keys.
  int first_block, last_block;
  int whole_from, whole_to;  // a block that starts between these lies inside every query's window
  int query, queries, keys, head;
  int batch, query_start, key_start;  // the sequence's place in the tensors
  int sequence;                       // if PACKED, its number

  DEVICE bool exists() const { return last_block >= 0; }
  DEVICE int kv_head() const { return u32(head) / (HEADS / KV_HEADS); }
  DEVICE i64 output_row(int row) const { return (i64(batch) * queries + query_start + row) * HEADS + head; }

  // The window of a query, both ends included.
  DEVICE int lowest(int row) const { return LEFT < 0 ? 0 : max(row + keys - queries - LEFT, 0); }
  DEVICE int highest(int row) const { return keys - 1 + (RIGHT < 0 ? 0 : min(row + 1 - queries + RIGHT, 0)); }
  DEVICE bool in_window(int row, int key) const { return lowest(row) <= key && key <= highest(row); }

  DEVICE void find_blocks() {
    const int last = query + min(TILE_ROWS, queries - query) - 1;
    first_block = u32(lowest(query)) / TILE_KEYS * TILE_KEYS;
    last_block = u32(max(highest(last), first_block)) / TILE_KEYS * TILE_KEYS;
    whole_from = lowest(last);
    whole_to = highest(query) - (TILE_KEYS - 1);
  }
};

struct Sequences {
  int count;
  int queries, keys;  // of each sequence, or if PACKED of all together
  int longest;        // that a bias covers
  int places;         // that the ends have in memory, of which `count` are true
  const i32 *ends, *key_ends;  // with a cache, the second are the sequences' lengths
  Faults faults;
  bool settled;  // no kernel that may still be running writes the ends, the lengths or the page table
  Pages pages;

  // The page of a key, or of the nearest that the sequence's queries may see. One outside the cache gives 0.
  DEVICE int page(const Tile& tile, int key) const {
    if (tile.keys == 0) return 0;
    return max(pages.checked(pages.entry(tile.sequence, min(max(key, tile.lowest(0)), tile.keys - 1)), faults), 0);
  }

  // By one warp.
  DEVICE void check(const i32* stops, int rows) const {
    for (int sequence = threadIdx.x % 32; sequence < count; sequence += 32) {
      const int start = sequence ? stops[sequence - 1] : 0, stop = stops[sequence];
      if (stop < start || stop > rows) faults.report(BAD_END, stop, rows);
      else if (start >= 0 && stop - start > longest) faults.report(SEQUENCE_TOO_LONG, stop - start, longest);
      else if (PAGE && start >= 0 && stop > start) pages.allows(key_ends[sequence], stop - start, faults);
    }
  }
  DEVICE void check() const {
    if constexpr (PACKED) check(ends, queries);
    if constexpr (PACKED && !PAGE) check(key_ends, keys);
  }
};

// Gives one of several workers its tiles. A whole warp calls it, and every lane gets the same answer.
//
// Tiles are numbered by sequence, then by band of BAND heads, then from the last queries to the first, which
// under a causal mask is from the longest to the shortest. Workers take them forwards and backwards in turn,
// which evens out their sums if there is one band in all. With PAIRED, a head's tiles are instead numbered from
// both ends inwards, and a worker takes two at a time: a long one and a short one.
struct Walker {
  const Sequences& sequences;
  u32 worker, workers, round = 0;
  // Packed sequences are read 32 at a time, one in each lane. Ends that fall or stray are clamped. The rows
  // after the last end make one more sequence, which has no keys.
  int read = 0, start = 0, stop = 0, key_start = 0, key_stop = 0, tiles_through = 0;
  int given_end = 0, given_key_end = 0;

  // It does not wait for the true sizes, which are on their way from memory too.
  DEVICE void request_ends() {
    if (const int sequence = read + threadIdx.x % 32; PACKED && sequence < sequences.places)
      given_end = sequences.ends[sequence], given_key_end = sequences.key_ends[sequence];
  }

  DEVICE static int last_lane(int value) { return __shfl_sync(~0u, value, 31); }

  DEVICE static void follow(int& start, int& stop, int given, int rows) {
    const int lane = threadIdx.x % 32, before = last_lane(stop);
    stop = warp_scan(max(before, min(given, rows)), lane, [](int a, int b) { return max(a, b); });
    const int previous = __shfl_up_sync(~0u, stop, 1);
    start = lane ? previous : before;
  }

  DEVICE void read_ends() {
    const int lane = threadIdx.x % 32, sequence = read + lane;
    const bool real = sequence < sequences.count;
    if (read) request_ends();
    const int end = real ? given_end : sequences.queries, key_end = real ? given_key_end : 0;
    follow(start, stop, end, sequences.queries);
    if constexpr (PAGE) key_stop = u32(key_end) <= sequences.pages.room() ? key_end : 0;
    else follow(key_start, key_stop, key_end, sequences.keys);
    tiles_through = last_lane(tiles_through) + warp_scan(ceil_div(stop - start, TILE_ROWS), lane, [](int a, int b) { return a + b; });
    read += 32;
  }

  // The first call must follow `request_ends`.
  DEVICE Tile next() {
    const u32 index = PAIRED ? (round / 2 * workers + worker) * 2 + round % 2
                             : round * workers + (round % 2 ? workers - 1 - worker : worker);
    const u32 unit = index / HEADS;
    round++;
    Tile tile = {0, -1};
    u32 tiles, tiles_before;
    if constexpr (PACKED) {
      u32 holders;
      while (!(holders = __ballot_sync(~0u, unit < tiles_through))) {
        if (last_lane(stop) >= sequences.queries) return tile;
        read_ends();
      }
      const auto held = [&](int value) { return __shfl_sync(~0u, value, __ffs(holders) - 1); };
      tile.sequence = read - 32 + __ffs(holders) - 1;
      tile.query_start = held(start), tile.queries = held(stop - start);
      tile.key_start = held(key_start), tile.keys = min(held(key_stop - key_start), sequences.longest);
      tiles = ceil_div(tile.queries, TILE_ROWS);
      tiles_before = held(tiles_through) - tiles;
    } else {
      tile.queries = sequences.queries, tile.keys = sequences.keys;
      tiles = ceil_div(tile.queries, TILE_ROWS);
      if (unit >= tiles * sequences.count) return tile;
      tile.batch = unit / tiles;
      tiles_before = tile.batch * tiles;
    }
    const u32 within = index - tiles_before * HEADS, band = within / BAND / tiles, rank = within / BAND - band * tiles;
    tile.head = band * BAND + within % BAND;
    tile.query = (!PAIRED ? tiles - 1 - rank : rank % 2 ? rank / 2 : tiles - 1 - rank / 2) * TILE_ROWS;
    tile.find_blocks();
    return tile;
  }

  // It waits for the previous kernel as late as it can. Only the first worker waits if it has no work.
  DEVICE Tile first() {
    if (PACKED && !sequences.settled) await_previous_kernel();
    request_ends();
    const Tile tile = next();
    if (tile.exists() || worker == 0) await_previous_kernel();
    return tile;
  }

  DEVICE void finish() const {
    if (worker == 0) sequences.check();
  }
};
