/* The plan as data. tables.c and code.c, which are generated, define it. */
#ifndef KIME_TABLES_H
#define KIME_TABLES_H

#include <stdbool.h>

#include "counts.h"
#include "kime_plan.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "An exported plan needs a little-endian 64-bit host."
#endif

/* What sizes are computed from. The last six steer the kernels that pack weights. */
enum {
  VARIABLE_DIMS = 0,
  VARIABLE_STATE_DIMS = VARIABLE_DIMS + DIM_COUNT,
  VARIABLE_MULTIPROCESSORS = VARIABLE_STATE_DIMS + STATE_DIM_COUNT,
  VARIABLE_FIRST,
  VARIABLE_ROWS,
  VARIABLE_ROW_STRIDE,
  VARIABLE_COLUMN_STRIDE,
  VARIABLE_DTYPE,
  VARIABLE_CHECK,
  VARIABLE_COUNT
};

/* What addresses are computed from. The caller's tensors come last. */
enum {
  BASE_NULL,
  BASE_WEIGHTS,
  BASE_ARENA,
  BASE_SCRATCH,
  BASE_FAULT,
  BASE_FLAG,
  BASE_LOGICAL,
  BASE_STATE,
  BASE_TENSORS = BASE_STATE + STATE_COUNT,
  BASE_COUNT = BASE_TENSORS + TENSOR_COUNT
};

typedef enum {
  OP_NUMBER, OP_VARIABLE, OP_ADD, OP_SUBTRACT, OP_MULTIPLY, OP_FLOOR_DIVIDE, OP_MODULO, OP_CEIL_DIVIDE,
  OP_MIN, OP_MAX, OP_LESS, OP_LESS_EQUAL, OP_EQUAL, OP_NOT_EQUAL
} Operator;

typedef int32_t Size; /* an index into `nodes` */

typedef struct {
  Operator op;
  Size left, right;
  int64_t value; /* the number, or the variable's index */
} SizeNode;

enum { MAP_RANK = 5 };

/* What no size changes in a tensor map. Axes run innermost first. */
typedef struct {
  int32_t rank, element_bytes, swizzle, tf32, im2col;
  int32_t lower[MAP_RANK - 2], upper[MAP_RANK - 2];
  uint32_t steps[MAP_RANK];
} MapForm;

typedef struct {
  MapForm form;
  Size extents[MAP_RANK], strides[MAP_RANK - 1], box[MAP_RANK];
} MapRecipe;

typedef enum { ARG_BITS, ARG_I32, ARG_U32, ARG_I64, ARG_U64, ARG_POINTER, ARG_MAP } ArgumentKind;

typedef struct {
  ArgumentKind kind;
  Size size;      /* an integer's value, or the offset into a buffer */
  int32_t buffer; /* among those of the step */
  int32_t map;    /* an index into `maps` */
  uint64_t bits;  /* of a constant */
} Argument;

/* Steps that differ only in their buffers share one. */
typedef struct {
  int32_t kernel;
  Size grid[3], block[3], cluster[3], shared_bytes;
  bool overlap;
  int32_t argument_count;
  const Argument *arguments;
} Launch;

typedef struct {
  int32_t base;
  uint64_t offset;
} Place;

typedef struct {
  const char *line;
  const Launch *launch;
  const int32_t *buffers; /* indices into `places` */
} Step;

typedef struct {
  const int64_t *dims;
  uint64_t arena_bytes, scratch_bytes;
  int32_t step_count;
  const Step *steps;  /* with movers, the outward one is the last */
  const Step *inward; /* NULL without movers */
} Bucket;

typedef struct {
  const char *function;
  const uint64_t *cubin, *ptx; /* no PTX where the code runs on one architecture alone */
  int32_t shared_bytes;
  bool overlaps, has_large_clusters;
} Kernel;

typedef struct {
  int32_t weight;
  Step pack;
  uint64_t offset;
  bool is_lossless;
} Slot;

typedef struct {
  const char *arch;
  int32_t major, minor;
  bool is_specific; /* as sm_90a is */
  int32_t shared_bytes;
  uint64_t weight_bytes;
  int32_t kernel_count, slot_count, fold_count, bucket_count;
  const Kernel *kernels;
  const Slot *slots;
  const Step *folds;
  const Bucket *buckets; /* the first that fits a call is the smallest */
} Program;

/* A weight as rows of the tensor in the file. */
typedef struct {
  const char *tensor, *dtype; /* as the file spells them */
  int64_t rows, columns, chunk_rows;
  uint64_t bytes;
  int32_t dtype_code;
  uint64_t least_nan; /* the bits of the smallest magnitude that is NaN, or 0 if the type has none */
} StoredWeight;

typedef struct {
  const char *tensor, *sha256;
} StoredCubin;

typedef struct {
  Size holds;
  const char *text;
} Condition;

typedef struct {
  Size bytes;
  const Size *extents;
} SizedTensor;

typedef struct {
  kime_description description;
  int32_t newest_format;
  bool skips_null_outputs;
  int32_t program_count, cubin_count, condition_count, fault_count;
  const Program *programs; /* the newest architecture first */
  const StoredCubin *cubins;
  const Condition *conditions;
  const char *const *faults; /* by kind, from 1. The bytes 1 and 2 stand for the value and its limit. */
  const StoredWeight *weights;
  const SizedTensor *tensors, *state;
  const SizeNode *nodes;
  const MapRecipe *maps;
  const Place *places;
} Tables;

extern const Tables kime_tables;

#endif
