// How the threads of the depthwise kernels share the channels of a convolution with small groups.
//
// Each of GROUPS groups maps READ channels to WRITTEN. A thread has RUN written channels, which are whole groups
// or part of one, and loads the channels that they read in vectors of WIDTH. LANES neighbouring threads cover a
// block's slice of the channels, and its TEAMS teams of them take different pixels.
#pragma once
#include "common/overlap.cuh"
#include "common/vector.cuh"

constexpr int READ_CHANNELS = GROUPS * READ, WRITTEN_CHANNELS = GROUPS * WRITTEN;
constexpr int SLICE = LANES * RUN, SLICES = ceil_div(WRITTEN_CHANNELS, SLICE), TEAMS = THREADS / LANES;
// A vector holds STEP channels of each of the thread's groups, so it takes CHUNKS vectors to read them all.
constexpr int STEP = WIDTH / ceil_div(RUN, WRITTEN), CHUNKS = READ / STEP;
static_assert(CHUNKS * STEP == READ && (CHUNKS == 1 || WRITTEN % RUN == 0));

using Chunk = Vector<Element, WIDTH>;

DEVICE int first_read(u32 written, int chunk) { return written / WRITTEN * READ + chunk * STEP; }

// The chunk's channel `step` in the group of the thread's channel `i`.
DEVICE f32 read_for(const Chunk& chunk, int i, int step) { return widen(chunk[i / WRITTEN * STEP + step]); }
