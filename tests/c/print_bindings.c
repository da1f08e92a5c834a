/* Prints what an export binds, with no GPU. Each line of its input is a question:
 *
 *   MAJOR MINOR SHARED_BYTES MULTIPROCESSORS FIRST ROWS, a size for each dim, and one for each dim of the state
 *
 * Each answer is a line of JSON. The base number n of an address is at n << 40. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "binding.h"

static void check(kime_status status) {
  if (status == KIME_OK) return;
  fprintf(stderr, "%s\n", kime_last_error());
  exit(1);
}

#define PRINT_LIST(values, count)                                                                   \
  do {                                                                                              \
    printf("[");                                                                                    \
    for (int at = 0; at < (count); at++) printf("%s%" PRId64, at ? "," : "", (int64_t)(values)[at]); \
    printf("],");                                                                                   \
  } while (0)

static void print_map(const MapLayout *map) {
  const MapForm *form = &map->form;
  printf("[%" PRIu64 ",", map->address);
  PRINT_LIST(map->extents, form->rank);
  PRINT_LIST(map->strides, form->rank - 1);
  PRINT_LIST(map->box, form->im2col ? 2 : form->rank);
  PRINT_LIST(form->lower, form->im2col ? form->rank - 2 : 0);
  PRINT_LIST(form->upper, form->im2col ? form->rank - 2 : 0);
  PRINT_LIST(form->steps, form->rank);
  printf("%d,%d,%d]", form->element_bytes, form->swizzle, form->tf32);
}

static void print_step(const Program *program, const Step *step, const Frame *frame) {
  Geometry geometry;
  check(kime_bind_geometry(step, frame, &geometry));
  if (geometry.is_empty) return;
  const Kernel *kernel = &program->kernels[step->launch->kernel];
  printf(",[\"%s\",", kernel->function);
  PRINT_LIST(geometry.grid, 3);
  PRINT_LIST(geometry.block, 3);
  PRINT_LIST(geometry.cluster, 3);
  printf("%" PRIu32 ",%d", geometry.shared_bytes, step->launch->overlap);
  if ((step->launch->overlap && !kernel->overlaps) ||
      (geometry.cluster[0] * geometry.cluster[1] * geometry.cluster[2] > 8 && !kernel->has_large_clusters))
    printf(",\"its kernel lacks an attribute\"");
  for (int32_t i = 0; i < step->launch->argument_count; i++) {
    const Argument *argument = &step->launch->arguments[i];
    printf(",[%d,", kime_follows_caller(step, argument));
    if (argument->kind == ARG_MAP) {
      MapLayout map;
      check(kime_bind_map(step, argument, frame, &map));
      print_map(&map);
    } else {
      uint64_t word;
      check(kime_bind_word(step, argument, frame, &word));
      printf("%" PRIu64, argument->kind == ARG_I32 ? (uint32_t)word : word);
    }
    printf("]");
  }
  printf("]");
}

static void print_program(const Program *program, Frame frame, const int64_t *sizes) {
  for (int32_t i = 0; i < program->slot_count; i++) {
    const StoredWeight *weight = &kime_tables.weights[program->slots[i].weight];
    frame.variables[VARIABLE_ROW_STRIDE] = weight->columns;
    frame.variables[VARIABLE_COLUMN_STRIDE] = 1;
    frame.variables[VARIABLE_DTYPE] = weight->dtype_code;
    print_step(program, &program->slots[i].pack, &frame);
  }
  for (int32_t i = 0; i < program->fold_count; i++) print_step(program, &program->folds[i], &frame);
  check(kime_frame_sizes(&frame, sizes));
  const Bucket *bucket = kime_choose_bucket(program, sizes);
  if (bucket->inward) {
    print_step(program, bucket->inward, &frame);
    check(kime_frame_sizes(&frame, bucket->dims));
  }
  for (int32_t i = 0; i < bucket->step_count; i++) print_step(program, &bucket->steps[i], &frame);
}

int main(void) {
  enum { LEADING = 6 };
  for (;;) {
    int64_t asked[LEADING + DIM_COUNT + STATE_DIM_COUNT];
    for (size_t i = 0; i < sizeof asked / sizeof *asked; i++)
      if (scanf("%" SCNd64, &asked[i]) != 1) return 0;
    Frame frame = {0};
    for (int base = 0; base < BASE_COUNT; base++) frame.bases[base] = (uint64_t)base << 40;
    frame.variables[VARIABLE_MULTIPROCESSORS] = asked[3];
    frame.variables[VARIABLE_FIRST] = asked[4];
    frame.variables[VARIABLE_ROWS] = asked[5];
    for (int i = 0; i < STATE_DIM_COUNT; i++) frame.variables[VARIABLE_STATE_DIMS + i] = asked[LEADING + DIM_COUNT + i];
    bool from_ptx;
    const Program *program = kime_choose_program((int)asked[0], (int)asked[1], (int)asked[2], &from_ptx);
    printf("[\"%s%s\"", program ? program->arch : "none", program && from_ptx ? " from PTX" : "");
    if (program) print_program(program, frame, asked + LEADING);
    printf("]\n");
  }
}
