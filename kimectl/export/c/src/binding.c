#include "binding.h"

#include <inttypes.h>
#include <string.h>

#include "errors.h"

_Static_assert(sizeof(MapLayout) == 8 * 2 * MAP_RANK + 4 * (MAP_RANK + 1) + sizeof(MapForm), "it has padding");

static bool is_native(const Program *program, int major, int minor) {
  return major == program->major && (program->is_specific ? minor == program->minor : minor >= program->minor);
}

static bool is_portable(const Program *program, int major, int minor) {
  return !program->is_specific && (major > program->major || is_native(program, major, minor));
}

const Program *kime_choose_program(int major, int minor, int block_shared_bytes, bool *from_ptx) {
  for (int pass = 0; pass < 2; pass++) {
    *from_ptx = pass == 1;
    for (int32_t i = 0; i < kime_tables.program_count; i++) {
      const Program *program = &kime_tables.programs[i];
      if ((*from_ptx ? is_portable : is_native)(program, major, minor) && program->shared_bytes <= block_shared_bytes)
        return program;
    }
  }
  return NULL;
}

kime_status kime_frame_sizes(Frame *frame, const int64_t *sizes) {
  for (int32_t i = 0; i < DIM_COUNT; i++) {
    const kime_dim *dim = &kime_tables.description.dims[i];
    if (!sizes) return kime_fail(KIME_BAD_ARGUMENT, "`sizes` is NULL, and %s needs one", dim->name);
    if (sizes[i] < 0 || sizes[i] > dim->most)
      return kime_fail(KIME_BAD_ARGUMENT,
                       "%s=%" PRId64 " is outside the plan's buckets, whose largest is %" PRId64
                       "; split the call, or compile with a larger bucket",
                       dim->name, sizes[i], dim->most);
    frame->variables[VARIABLE_DIMS + i] = sizes[i];
  }
  return KIME_OK;
}

kime_status kime_check_conditions(const Frame *frame) {
  for (int32_t i = 0; i < kime_tables.condition_count; i++) {
    const Condition *condition = &kime_tables.conditions[i];
    int64_t holds;
    TRY(kime_evaluate(condition->holds, frame, condition->text, &holds));
    if (!holds)
      return kime_fail(KIME_BAD_ARGUMENT, "%s cannot run at these sizes: %s", kime_tables.description.name,
                       condition->text);
  }
  return KIME_OK;
}

bool kime_sizes_within(const int64_t *sizes, const int64_t *limits) {
  for (int32_t i = 0; i < DIM_COUNT; i++)
    if (sizes[i] > limits[i]) return false;
  return true;
}

const Bucket *kime_choose_bucket(const Program *program, const int64_t *sizes) {
  const Bucket *bucket = program->buckets, *largest = bucket + program->bucket_count - 1;
  while (bucket < largest && !kime_sizes_within(sizes, bucket->dims)) bucket++;
  return bucket;
}

/* C rounds a quotient towards zero, and a plan's sizes round it down, as Python does. */
static bool divide(Operator op, int64_t left, int64_t right, int64_t *value) {
  if (right == 0 || (left == INT64_MIN && right == -1)) return false;
  int64_t quotient = left / right, remainder = left % right;
  if (remainder && (remainder < 0) != (right < 0)) quotient--, remainder += right;
  *value = op == OP_MODULO ? remainder : quotient + (op == OP_CEIL_DIVIDE && remainder);
  return true;
}

static bool compute(Size size, const int64_t *variables, int64_t *value) {
  const SizeNode *node = &kime_tables.nodes[size];
  int64_t left = 0, right = 0;
  if (node->op > OP_VARIABLE && !(compute(node->left, variables, &left) && compute(node->right, variables, &right)))
    return false;
  switch (node->op) {
    case OP_NUMBER: *value = node->value; return true;
    case OP_VARIABLE: *value = variables[node->value]; return true;
    case OP_ADD: return !__builtin_add_overflow(left, right, value);
    case OP_SUBTRACT: return !__builtin_sub_overflow(left, right, value);
    case OP_MULTIPLY: return !__builtin_mul_overflow(left, right, value);
    case OP_FLOOR_DIVIDE:
    case OP_MODULO:
    case OP_CEIL_DIVIDE: return divide(node->op, left, right, value);
    case OP_MIN: *value = left < right ? left : right; return true;
    case OP_MAX: *value = left > right ? left : right; return true;
    case OP_LESS: *value = left < right; return true;
    case OP_LESS_EQUAL: *value = left <= right; return true;
    case OP_EQUAL: *value = left == right; return true;
    case OP_NOT_EQUAL: *value = left != right; return true;
  }
  return false;
}

kime_status kime_evaluate(Size size, const Frame *frame, const char *subject, int64_t *value) {
  *value = 0;
  if (compute(size, frame->variables, value)) return KIME_OK;
  return kime_fail(KIME_BAD_ARGUMENT, "a size of '%s' divides by zero or overflows at these sizes", subject);
}

static kime_status integer(const Step *step, Size size, const Frame *frame, ArgumentKind kind, uint64_t *word) {
  static const struct {
    const char *name;
    int64_t least, most;
  } ranges[] = {[ARG_I32] = {"i32", INT32_MIN, INT32_MAX},
                [ARG_U32] = {"u32", 0, UINT32_MAX},
                [ARG_I64] = {"i64", INT64_MIN, INT64_MAX},
                [ARG_U64] = {"u64", 0, INT64_MAX}};
  int64_t value;
  TRY(kime_evaluate(size, frame, step->line, &value));
  *word = (uint64_t)value;
  if (value >= ranges[kind].least && value <= ranges[kind].most) return KIME_OK;
  return kime_fail(KIME_BAD_ARGUMENT, "in the launch of '%s', %" PRId64 " does not fit %s", step->line, value,
                   ranges[kind].name);
}

static kime_status sides(const Step *step, const Size *sizes, int count, const Frame *frame, uint32_t *values) {
  for (int i = 0; i < count; i++) {
    uint64_t word;
    TRY(integer(step, sizes[i], frame, ARG_U32, &word));
    values[i] = (uint32_t)word;
  }
  return KIME_OK;
}

kime_status kime_bind_geometry(const Step *step, const Frame *frame, Geometry *geometry) {
  const Launch *launch = step->launch;
  TRY(sides(step, launch->grid, 3, frame, geometry->grid));
  geometry->is_empty = !(geometry->grid[0] && geometry->grid[1] && geometry->grid[2]);
  if (geometry->is_empty) return KIME_OK;
  TRY(sides(step, launch->block, 3, frame, geometry->block));
  TRY(sides(step, launch->cluster, 3, frame, geometry->cluster));
  return sides(step, &launch->shared_bytes, 1, frame, &geometry->shared_bytes);
}

static const Place *place_of(const Step *step, const Argument *argument) {
  return &kime_tables.places[step->buffers[argument->buffer]];
}

bool kime_follows_caller(const Step *step, const Argument *argument) {
  return argument->kind >= ARG_POINTER && place_of(step, argument)->base >= BASE_TENSORS;
}

static kime_status address_of(const Step *step, const Argument *argument, const Frame *frame, uint64_t *address) {
  const Place *place = place_of(step, argument);
  TRY(integer(step, argument->size, frame, ARG_I64, address));
  *address += frame->bases[place->base] + place->offset;
  return KIME_OK;
}

kime_status kime_bind_word(const Step *step, const Argument *argument, const Frame *frame, uint64_t *word) {
  if (argument->kind >= ARG_POINTER) return address_of(step, argument, frame, word);
  if (argument->kind != ARG_BITS) return integer(step, argument->size, frame, argument->kind, word);
  *word = argument->bits;
  return KIME_OK;
}

kime_status kime_bind_map(const Step *step, const Argument *argument, const Frame *frame, MapLayout *map) {
  const MapRecipe *recipe = &kime_tables.maps[argument->map];
  const int32_t rank = recipe->form.rank;
  memset(map, 0, sizeof *map);
  map->form = recipe->form;
  for (int32_t i = 0; i < rank; i++) TRY(integer(step, recipe->extents[i], frame, ARG_U64, &map->extents[i]));
  for (int32_t i = 0; i < rank - 1; i++) TRY(integer(step, recipe->strides[i], frame, ARG_U64, &map->strides[i]));
  TRY(sides(step, recipe->box, recipe->form.im2col ? 2 : rank, frame, map->box));
  return address_of(step, argument, frame, &map->address);
}
