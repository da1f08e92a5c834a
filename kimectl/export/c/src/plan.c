/* Loading a plan onto a GPU, and freeing it. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdlib.h>

#include "runtime.h"

enum { STATE_ALIGNMENT = 1024 };

static kime_status set_state_sizes(Frame *frame, const int64_t *sizes) {
  for (int32_t i = 0; i < STATE_DIM_COUNT; i++) {
    const kime_dim *dim = &kime_tables.description.state_dims[i];
    const int64_t size = sizes ? sizes[i] : dim->usual;
    if (size < 1 || size > dim->most)
      return kime_fail(KIME_BAD_ARGUMENT, "%s takes a number from 1 to %" PRId64 ", not %" PRId64, dim->name, dim->most,
                       size);
    frame->variables[VARIABLE_STATE_DIMS + i] = size;
  }
  return KIME_OK;
}

static kime_status open_device(kime_plan *plan, int32_t ordinal, bool *from_ptx) {
  int count, major, minor, shared_bytes, multiprocessors;
  TRY(kime_open_driver());
  TRY(DRIVER(cuDeviceGetCount, &count));
  if (ordinal < 0 || ordinal >= count)
    return kime_fail(KIME_NO_GPU, "there is no GPU %d; this machine has %d", ordinal, count);
  TRY(DRIVER(cuDeviceGet, &plan->device, ordinal));
  TRY(DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, plan->device));
  TRY(DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, plan->device));
  TRY(DRIVER(cuDeviceGetAttribute, &shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, plan->device));
  TRY(DRIVER(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, plan->device));
  plan->frame.variables[VARIABLE_MULTIPROCESSORS] = multiprocessors;
  if (!(plan->program = kime_choose_program(major, minor, shared_bytes, from_ptx)))
    return kime_fail(KIME_NO_GPU,
                     "%s was compiled for %s, but GPU %d is sm_%d%d, with %d bytes of shared memory a block; "
                     "compile it with that --arch, and export it again",
                     kime_tables.description.name, kime_tables.description.architectures, ordinal, major, minor,
                     shared_bytes);
  CUcontext cuda;
  TRY(DRIVER(cuDevicePrimaryCtxRetain, &cuda, plan->device));
  plan->cuda = cuda;
  return KIME_OK;
}

static kime_status load_kernel(kime_plan *plan, int32_t index, bool from_ptx) {
  const Kernel *kernel = &plan->program->kernels[index];
  CUmodule module;
  CUfunction function;
  int static_bytes;
  TRY(checked(kime_driver.cuModuleLoadData(&module, from_ptx ? kernel->ptx : kernel->cubin), "loading",
              kernel->function));
  plan->modules[index] = module;
  TRY(DRIVER(cuModuleGetFunction, &function, module, kernel->function));
  plan->functions[index] = function;
  TRY(DRIVER(cuFuncLoad, function)); /* or its first launch might load it, and wait for the GPU */
  TRY(DRIVER(cuFuncGetAttribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function));
  const int dynamic_bytes = kernel->shared_bytes > static_bytes ? kernel->shared_bytes - static_bytes : 0;
  TRY(DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes));
  /* Two kernels share a multiprocessor only under the same division of L1 and shared memory. */
  if (kernel->overlaps)
    TRY(DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100));
  if (kernel->has_large_clusters)
    TRY(DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  return KIME_OK;
}

static kime_status create_state(kime_plan *plan) {
  uint64_t *bases = &plan->frame.bases[BASE_STATE];
  for (int32_t i = 0; i < STATE_COUNT; i++) {
    int64_t bytes;
    TRY(kime_evaluate(kime_tables.state[i].bytes, &plan->frame, "the state", &bytes));
    bases[i] = plan->state_bytes;
    plan->state_bytes += round_up((uint64_t)bytes, STATE_ALIGNMENT);
  }
  if (!plan->state_bytes) return KIME_OK;
  TRY(kime_allocate(&plan->state, plan->state_bytes, "the state"));
  for (int32_t i = 0; i < STATE_COUNT; i++) bases[i] += plan->state;
  TRY(DRIVER(cuEventCreate, &plan->handover, CU_EVENT_DISABLE_TIMING));
  TRY(DRIVER(cuMemsetD8Async, plan->state, 0, plan->state_bytes, plan->stream));
  return DRIVER(cuStreamSynchronize, plan->stream);
}

static kime_status create_resources(kime_plan *plan, bool from_ptx) {
  const Program *program = plan->program;
  plan->modules = calloc((size_t)program->kernel_count + 1, sizeof *plan->modules);
  plan->functions = calloc((size_t)program->kernel_count + 1, sizeof *plan->functions);
  if (!plan->modules || !plan->functions) return kime_no_host_memory();
  for (int32_t i = 0; i < program->kernel_count; i++) TRY(load_kernel(plan, i, from_ptx));
  TRY(DRIVER(cuStreamCreate, &plan->stream, CU_STREAM_NON_BLOCKING));
  TRY(kime_faults_create(&plan->faults));
  const uint64_t flag = round_up(program->weight_bytes, sizeof(int32_t));
  TRY(kime_allocate(&plan->weights, flag + sizeof(int32_t), "the weights"));
  plan->frame.bases[BASE_WEIGHTS] = plan->weights;
  plan->frame.bases[BASE_FLAG] = plan->weights + flag;
  plan->frame.bases[BASE_FAULT] = (uintptr_t)plan->faults;
  return create_state(plan);
}

static kime_status fill_plan(kime_plan *plan, const PlanFile *file, int32_t device, const int64_t *state_sizes) {
  bool from_ptx = false;
  CUstreamCaptureMode mode;
  TRY(set_state_sizes(&plan->frame, state_sizes));
  TRY(open_device(plan, device, &from_ptx));
  TRY(kime_enter(plan->cuda, &mode));
  const kime_status status = create_resources(plan, from_ptx);
  kime_leave(mode);
  TRY(status);
  return file || WEIGHT_COUNT == 0 ? kime_write_file(plan, file, 0) : KIME_OK;
}

static kime_status create_plan(const PlanFile *file, int32_t device, const int64_t *state_sizes, kime_plan **result) {
  kime_plan *plan = calloc(1, sizeof *plan);
  if (!plan) return kime_no_host_memory();
  pthread_mutex_init(&plan->lock, NULL);
  const kime_status status = fill_plan(plan, file, device, state_sizes);
  if (status == KIME_OK) *result = plan;
  else kime_destroy_plan(plan);
  return status;
}

kime_status kime_load(const char *path, int32_t device, const int64_t *state_sizes, kime_plan **plan) {
  REQUIRE(plan);
  *plan = NULL;
  if (!path) return create_plan(NULL, device, state_sizes, plan);
  PlanFile file;
  kime_status status = kime_file_open(&file, path);
  if (status == KIME_OK) status = kime_file_verify(&file, false);
  if (status == KIME_OK) status = create_plan(&file, device, state_sizes, plan);
  kime_file_close(&file);
  return status;
}

/* The driver's results are ignored: after a crash nothing can be released, and that error was already returned. */
void kime_destroy_plan(kime_plan *plan) {
  CUstreamCaptureMode mode;
  if (plan->cuda && kime_enter(plan->cuda, &mode) == KIME_OK) {
    if (plan->stream) kime_driver.cuStreamDestroy(plan->stream);
    if (plan->handover) kime_driver.cuEventDestroy(plan->handover);
    if (plan->weights) kime_driver.cuMemFree(plan->weights);
    for (int32_t i = 0; i < WEIGHT_COUNT; i++)
      if (plan->tables[i]) kime_driver.cuMemFree(plan->tables[i]);
    if (plan->state) kime_driver.cuMemFree(plan->state);
    kime_faults_destroy(plan->faults);
    for (int32_t i = 0; plan->modules && i < plan->program->kernel_count; i++)
      if (plan->modules[i]) kime_driver.cuModuleUnload(plan->modules[i]);
    kime_leave(mode);
  }
  if (plan->cuda) kime_driver.cuDevicePrimaryCtxRelease(plan->device);
  pthread_mutex_destroy(&plan->lock);
  free(plan->modules);
  free(plan->functions);
  free(plan);
}

void kime_free(kime_plan *plan) {
  if (!plan) return;
  pthread_mutex_lock(&plan->lock);
  plan->is_abandoned = true;
  const bool is_unused = !plan->contexts;
  pthread_mutex_unlock(&plan->lock);
  if (is_unused) kime_destroy_plan(plan);
}
