/* From the tables to numbers: a GPU's program, a call's bucket, and a step's geometry and arguments.
 * These are pure functions, which never call the driver. */
#ifndef KIME_BINDING_H
#define KIME_BINDING_H

#include "tables.h"

/* All that a step depends on. */
typedef struct {
  int64_t variables[VARIABLE_COUNT];
  uint64_t bases[BASE_COUNT];
} Frame;

typedef struct {
  uint32_t grid[3], block[3], cluster[3], shared_bytes;
  bool is_empty; /* then the step is skipped, and has nothing but its grid */
} Geometry;

/* It has no padding, so two compare as bytes. With im2col, `box` is the channels and the pixels. */
typedef struct {
  uint64_t address, extents[MAP_RANK], strides[MAP_RANK - 1];
  uint32_t box[MAP_RANK + 1];
  MapForm form;
} MapLayout;

/* The newest program whose cubins run on such a GPU, or else the newest whose PTX does, or else NULL. */
const Program *kime_choose_program(int major, int minor, int block_shared_bytes, bool *from_ptx);

/* Sets a size for each dim, if each is within the largest bucket. */
kime_status kime_frame_sizes(Frame *frame, const int64_t *sizes);
kime_status kime_check_conditions(const Frame *frame);
/* The smallest that fits sizes which `kime_frame_sizes` accepted. */
const Bucket *kime_choose_bucket(const Program *program, const int64_t *sizes);
bool kime_sizes_within(const int64_t *sizes, const int64_t *limits);

/* `subject` is the line or tensor that an error names. */
kime_status kime_evaluate(Size size, const Frame *frame, const char *subject, int64_t *value);

kime_status kime_bind_geometry(const Step *step, const Frame *frame, Geometry *geometry);
/* A scalar or a pointer. One of four bytes lies in the low half. */
kime_status kime_bind_word(const Step *step, const Argument *argument, const Frame *frame, uint64_t *word);
kime_status kime_bind_map(const Step *step, const Argument *argument, const Frame *frame, MapLayout *map);
/* Whether it holds an address that the caller binds. */
bool kime_follows_caller(const Step *step, const Argument *argument);

#endif
