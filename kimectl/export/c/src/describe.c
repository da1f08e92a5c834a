/* What a plan takes and gives. */
#include <string.h>

#include "binding.h"
#include "errors.h"

const kime_description *kime_describe(void) { return &kime_tables.description; }

int32_t kime_find_tensor(const char *name) {
  for (int32_t i = 0; name && i < TENSOR_COUNT; i++)
    if (!strcmp(name, kime_tables.description.tensors[i].name)) return i;
  return -1;
}

int32_t kime_find_dim(const char *name) {
  for (int32_t i = 0; name && i < DIM_COUNT; i++)
    if (!strcmp(name, kime_tables.description.dims[i].name)) return i;
  return -1;
}

kime_status kime_tensor_shape(int32_t tensor, const int64_t *sizes, int64_t *shape, size_t *bytes) {
  if (tensor < 0 || tensor >= TENSOR_COUNT)
    return kime_fail(KIME_BAD_ARGUMENT, "%s has no tensor number %d", kime_tables.description.name, tensor);
  const kime_tensor *described = &kime_tables.description.tensors[tensor];
  const SizedTensor *sized = &kime_tables.tensors[tensor];
  Frame frame = {0};
  TRY(kime_frame_sizes(&frame, sizes));
  TRY(kime_check_conditions(&frame));
  for (int32_t axis = 0; shape && axis < described->rank; axis++)
    TRY(kime_evaluate(sized->extents[axis], &frame, described->name, &shape[axis]));
  int64_t total;
  TRY(kime_evaluate(sized->bytes, &frame, described->name, &total));
  if (bytes) *bytes = (size_t)total;
  return KIME_OK;
}
