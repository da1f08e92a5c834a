/* Runs the plan once, on GPU 0. It is C, and C++ too.
 *
 *   kime_example PLAN.kime [DIM=SIZE ...] [INPUT=FILE ...] [OUTPUT=FILE ...]
 *
 * A file holds a tensor's raw bytes. An input with none is zeros, and a dim with no size has its smallest bucket's. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kime_plan.h"

/* Your program will get its device memory from cuda.h or cudaMalloc. This one builds with no toolkit. */
static int (*retain_context)(void **context, int device);
static int (*make_current)(void *context);
static int (*allocate)(void **address, size_t bytes);
static int (*copy)(void *to, const void *from, size_t bytes);

static void stop(const char *message, const char *subject) {
  fprintf(stderr, "error: %s%s\n", message, subject);
  exit(1);
}

static void check(kime_status status) {
  if (status != KIME_OK) stop(kime_last_error(), "");
}

static void find(const char *symbol, void *function) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  void *address = driver ? dlsym(driver, symbol) : NULL;
  if (!address) stop("the NVIDIA driver lacks ", symbol);
  memcpy(function, &address, sizeof address);
}

static void start_cuda(void) {
  void *cuda;
  find("cuDevicePrimaryCtxRetain", &retain_context);
  find("cuCtxSetCurrent", &make_current);
  find("cuMemAlloc_v2", &allocate);
  find("cuMemcpy", &copy);
  if (retain_context(&cuda, 0) || make_current(cuda)) stop("cannot use GPU 0", "");
}

static void *zeros(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) stop("out of memory", "");
  return memory;
}

typedef struct {
  const char *path;
  void *on_host, *on_device;
  size_t bytes;
} Array;

static void read_input(const Array *array) {
  FILE *file = fopen(array->path, "rb");
  if (!file) stop("cannot read ", array->path);
  if (fread(array->on_host, 1, array->bytes, file) != array->bytes || fgetc(file) != EOF)
    stop("the input has another length at these sizes than ", array->path);
  fclose(file);
}

static void write_output(const Array *array) {
  FILE *file = fopen(array->path, "wbx");
  if (!file || fwrite(array->on_host, 1, array->bytes, file) != array->bytes || fclose(file))
    stop("cannot write a new file at ", array->path);
}

static void parse(char *word, int64_t *sizes, Array *arrays) {
  char *value = strchr(word, '='), *end;
  if (!value) stop("expected NAME=VALUE, not ", word);
  *value++ = 0;
  const int32_t dim = kime_find_dim(word), tensor = kime_find_tensor(word);
  if (dim >= 0) {
    sizes[dim] = strtoll(value, &end, 10);
    if (end == value || *end) stop("expected a size, not ", value);
  } else if (tensor >= 0) {
    arrays[tensor].path = value;
  } else {
    stop("the plan has no dim or tensor named ", word);
  }
}

int main(int argc, char **argv) {
  if (argc < 2) stop("give a plan file, and then any of DIM=SIZE, INPUT=FILE and OUTPUT=FILE", "");
  const kime_description *described = kime_describe();
  const int32_t count = described->input_count + described->output_count;
  int64_t *sizes = (int64_t *)zeros((size_t)described->dim_count, sizeof *sizes);
  Array *arrays = (Array *)zeros((size_t)count, sizeof *arrays);
  for (int32_t i = 0; i < described->dim_count; i++) sizes[i] = described->dims[i].usual;
  for (int i = 2; i < argc; i++) parse(argv[i], sizes, arrays);

  kime_plan *plan;
  kime_context *context;
  check(kime_load(argv[1], 0, NULL, &plan));
  check(kime_create_context(plan, NULL, NULL, &context));
  check(kime_set_sizes(context, sizes, described->dim_count));
  start_cuda();
  for (int32_t i = 0; i < count; i++) {
    Array *array = &arrays[i];
    check(kime_tensor_shape(i, sizes, NULL, &array->bytes));
    array->on_host = zeros(array->bytes, 1);
    if (i < described->input_count && array->path) read_input(array);
    if (array->bytes &&
        (allocate(&array->on_device, array->bytes) || copy(array->on_device, array->on_host, array->bytes)))
      stop("cannot put on the GPU: ", described->tensors[i].name);
    check(kime_bind(context, i, array->on_device, array->bytes));
  }

  check(kime_enqueue(context));
  check(kime_synchronize(context));

  for (int32_t i = described->input_count; i < count; i++) {
    const Array *array = &arrays[i];
    const kime_tensor *output = &described->tensors[i];
    if (array->bytes && copy(array->on_host, array->on_device, array->bytes)) stop("cannot read back ", output->name);
    if (array->path) write_output(array);
    printf("%s: %zu values of %s\n", output->name, array->bytes / (size_t)output->element_bytes, output->dtype);
  }
  kime_free_context(context);
  kime_free(plan);
  for (int32_t i = 0; i < count; i++) free(arrays[i].on_host);
  free(arrays);
  free(sizes);
  return 0;
}
