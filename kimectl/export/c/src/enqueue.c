/* A call: its sizes, its addresses and its launches. Nothing here allocates or waits for the GPU. */
#define _POSIX_C_SOURCE 200809L
#include <string.h>

#include "runtime.h"

static bool is_output(int32_t tensor) { return tensor >= kime_tables.description.input_count; }

static const char *name_of(int32_t tensor) { return kime_tables.description.tensors[tensor].name; }

static BucketWork *work_of(const kime_context *context, const Bucket *bucket) {
  return &context->work[bucket - context->plan->program->buckets];
}

kime_status kime_set_sizes(kime_context *context, const int64_t *sizes, int32_t count) {
  REQUIRE(context);
  if (context->bucket && count == DIM_COUNT && sizes &&
      !memcmp(sizes, &context->frame.variables[VARIABLE_DIMS], (size_t)count * sizeof *sizes))
    return KIME_OK;
  context->bucket = NULL;
  context->change = CHANGED_SIZES;
  if (count != DIM_COUNT)
    return kime_fail(KIME_BAD_ARGUMENT, "%s takes %d sizes, not %d", kime_tables.description.name, DIM_COUNT, count);
  TRY(kime_frame_sizes(&context->frame, sizes));
  TRY(kime_check_conditions(&context->frame));
  const Bucket *bucket = kime_choose_bucket(context->plan->program, sizes);
  if (!work_of(context, bucket)->is_built)
    return kime_fail(KIME_BAD_ARGUMENT, "these sizes need a larger bucket than the context's `most_sizes` allow");
  context->has_work = STATE_COUNT > 0;
  for (int32_t i = 0; i < TENSOR_COUNT; i++) {
    int64_t bytes;
    TRY(kime_evaluate(kime_tables.tensors[i].bytes, &context->frame, name_of(i), &bytes));
    context->bindings[i].bytes = (uint64_t)bytes;
    if (bytes && is_output(i)) context->has_work = true;
  }
  context->bucket = bucket;
  return KIME_OK;
}

kime_status kime_bind(kime_context *context, int32_t tensor, const void *address, size_t bytes) {
  REQUIRE(context);
  if (tensor < 0 || tensor >= TENSOR_COUNT)
    return kime_fail(KIME_BAD_ARGUMENT, "%s has no tensor number %d", kime_tables.description.name, tensor);
  Binding *binding = &context->bindings[tensor];
  uint64_t *base = &context->frame.bases[BASE_TENSORS + tensor];
  if (binding->is_bound && *base == (uintptr_t)address && binding->capacity == bytes) return KIME_OK;
  if (context->change < CHANGED_ADDRESSES) context->change = CHANGED_ADDRESSES;
  binding->is_bound = (uintptr_t)address % ADDRESS_ALIGNMENT == 0;
  binding->capacity = bytes;
  *base = binding->is_bound ? (uintptr_t)address : 0;
  if (binding->is_bound) return KIME_OK;
  return kime_fail(KIME_BAD_ARGUMENT, "'%s' is not aligned to %d bytes", name_of(tensor), ADDRESS_ALIGNMENT);
}

static kime_status check_bindings(const kime_context *context) {
  const Binding *bindings = context->bindings;
  const uint64_t *addresses = &context->frame.bases[BASE_TENSORS];
  /* The mover has copied the inputs before any output is written, so those may overlap. */
  const int32_t first_exposed = context->bucket->inward ? kime_tables.description.input_count : 0;
  for (int32_t i = 0; i < TENSOR_COUNT; i++) {
    const bool is_unwanted = is_output(i) && kime_tables.skips_null_outputs && bindings[i].is_bound && !addresses[i];
    if (!bindings[i].bytes || is_unwanted) continue;
    if (!addresses[i]) return kime_fail(KIME_BAD_ARGUMENT, "'%s' is not bound to any memory", name_of(i));
    if (bindings[i].capacity < bindings[i].bytes)
      return kime_fail(KIME_BAD_ARGUMENT, "'%s' needs %zu bytes at these sizes, and is bound to %zu", name_of(i),
                       (size_t)bindings[i].bytes, (size_t)bindings[i].capacity);
    for (int32_t other = first_exposed; is_output(i) && other < i; other++)
      if (addresses[other] && bindings[other].bytes && addresses[i] < addresses[other] + bindings[other].bytes &&
          addresses[other] < addresses[i] + bindings[i].bytes)
        return kime_fail(KIME_BAD_ARGUMENT, "the output '%s' overlaps '%s' in memory", name_of(i), name_of(other));
  }
  return KIME_OK;
}

static kime_status update(const kime_context *context, Launcher *launcher, const Step *step) {
  if (context->change == CHANGED_SIZES) return kime_launcher_bind(launcher, step, &context->frame);
  return kime_launcher_move(launcher, &context->frame);
}

/* All of it comes before the first launch, so that a call that is refused has done nothing. */
static kime_status rebind(kime_context *context) {
  const Bucket *bucket = context->bucket;
  const Step *inward = bucket->inward;
  TRY(check_bindings(context));
  if (inward) TRY(update(context, &context->inward, inward));
  work_of(context, bucket)->is_stale = true;
  for (int32_t i = 0; !inward && i < bucket->step_count; i++)
    TRY(update(context, &work_of(context, bucket)->launchers[i], &bucket->steps[i]));
  context->change = CHANGED_NOTHING;
  return KIME_OK;
}

static kime_status launch_steps(kime_context *context) {
  const Launcher *launchers = work_of(context, context->bucket)->launchers;
  for (int32_t i = 0; i < context->bucket->step_count; i++)
    TRY(kime_launcher_run(&launchers[i], context->plan->functions, context->stream, true));
  return KIME_OK;
}

/* What the bucket's graph holds, one by one, since a graph cannot be launched into a capture. */
static kime_status launch_fixed_steps(kime_context *context) {
  const Bucket *bucket = context->bucket;
  const Frame frame = kime_fixed_frame(context, bucket);
  TRY(kime_launcher_run(&context->inward, context->plan->functions, context->stream, false));
  bool may_overlap = false; /* kernels read the sizes early, so none may start before the mover has ended */
  for (int32_t i = 0; i < bucket->step_count; i++) {
    TRY(kime_launcher_bind(&context->spare, &bucket->steps[i], &frame));
    TRY(kime_launcher_run(&context->spare, context->plan->functions, context->stream, may_overlap));
    if (!context->spare.geometry.is_empty) may_overlap = true;
  }
  return KIME_OK;
}

/* An edit and a graph, whatever the sizes, the addresses and the number of launches. */
static kime_status launch_with_movers(kime_context *context, bool is_capturing) {
  if (is_capturing) return launch_fixed_steps(context);
  BucketWork *work = work_of(context, context->bucket);
  if (work->is_stale) TRY(kime_launcher_replace(&context->inward, context->plan->functions, work->graph, work->mover));
  work->is_stale = false;
  return DRIVER(cuGraphLaunch, work->graph, context->stream);
}

/* Orders the context's stream after that of the last one to touch the state. */
static kime_status take_state(kime_context *context) {
  kime_plan *plan = context->plan;
  const kime_context *owner = plan->state_owner;
  if (plan->state_bytes && owner && owner->stream != context->stream) {
    TRY(kime_refuse_capture(owner->stream, "follow the state's last call in another context's stream"));
    TRY(DRIVER(cuEventRecord, plan->handover, owner->stream));
    TRY(DRIVER(cuStreamWaitEvent, context->stream, plan->handover, 0));
  }
  plan->state_owner = context;
  return KIME_OK;
}

static kime_status check_plan(const kime_plan *plan) {
  for (int32_t i = 0; !plan->has_all_values && i < WEIGHT_COUNT; i++)
    if (!plan->has_values[i])
      return kime_fail(KIME_NO_WEIGHTS, "%s has no values for '%s'; refit it first", kime_tables.description.name,
                       kime_tables.description.weights[i].name);
  if (!plan->state_is_stale) return KIME_OK;
  return kime_fail(KIME_STALE_STATE,
                   "%s was refitted, and its state still holds what the old weights computed; call kime_reset_state "
                   "and start each sequence again, or refit with KIME_REFIT_KEEP_STATE",
                   kime_tables.description.name);
}

static kime_status run_call(kime_context *context) {
  kime_plan *plan = context->plan;
  TRY(check_plan(plan));
  if (!context->bucket) return kime_fail(KIME_BAD_ARGUMENT, "the context has no sizes; call kime_set_sizes first");
  if (!context->has_work) return KIME_OK;
  if (context->change != CHANGED_NOTHING) TRY(rebind(context));
  bool is_capturing;
  TRY(kime_is_capturing(context->stream, &is_capturing));
  if (is_capturing) {
    context->was_captured = true;
  } else {
    TRY(kime_faults_peek(context->faults,
                         ", in an earlier call; this one has not run, and kime_synchronize clears that"));
    if (STATE_COUNT > 0) TRY(take_state(context));
  }
  if (STATE_COUNT > 0) plan->state_is_used = true;
  return context->bucket->inward ? launch_with_movers(context, is_capturing) : launch_steps(context);
}

static kime_status zero_state(kime_context *context) {
  kime_plan *plan = context->plan;
  if (!plan->state_bytes) return KIME_OK;
  TRY(kime_refuse_capture(context->stream, "reset the state in a stream"));
  TRY(take_state(context));
  TRY(DRIVER(cuMemsetD8Async, plan->state, 0, plan->state_bytes, context->stream));
  plan->state_is_stale = plan->state_is_used = false;
  for (const kime_context *each = plan->contexts; each; each = each->next)
    if (each->was_captured) plan->state_is_used = true; /* replays use it unseen */
  return KIME_OK;
}

/* With the lock held, and the plan's CUDA context current. */
static kime_status admitted(kime_context *context, kime_status (*action)(kime_context *)) {
  pthread_mutex_t *lock = STATE_COUNT > 0 ? &context->plan->lock : &context->lock;
  CUcontext current;
  TRY(DRIVER(cuCtxGetCurrent, &current));
  const bool is_current = current == context->plan->cuda;
  if (!is_current) TRY(DRIVER(cuCtxPushCurrent, context->plan->cuda));
  pthread_mutex_lock(lock);
  const kime_status status = action(context);
  pthread_mutex_unlock(lock);
  if (!is_current) kime_driver.cuCtxPopCurrent(&current);
  return status;
}

kime_status kime_enqueue(kime_context *context) {
  REQUIRE(context);
  return admitted(context, run_call);
}

kime_status kime_reset_state(kime_context *context) {
  REQUIRE(context);
  return admitted(context, zero_state);
}
