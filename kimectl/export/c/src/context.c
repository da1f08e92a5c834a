/* Creating a context, with all the memory and graphs that its calls will need, and freeing it. */
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>

#include "runtime.h"

enum { ARENA_ALIGNMENT = 256, SCRATCH_ALIGNMENT = 1024 };

/* The buckets that a context serves, and its memory, in which scratch follows the arena. */
typedef struct {
  const int64_t *dims;
  uint64_t scratch_offset, bytes;
} Reach;

static kime_status find_reach(const Program *program, const int64_t *most_sizes, Reach *reach) {
  const Bucket *largest = &program->buckets[program->bucket_count - 1];
  if (most_sizes) {
    Frame frame;
    TRY(kime_frame_sizes(&frame, most_sizes));
    largest = kime_choose_bucket(program, most_sizes);
  }
  uint64_t arena = 0, scratch = 0;
  for (int32_t i = 0; i < program->bucket_count; i++) {
    const Bucket *bucket = &program->buckets[i];
    if (!kime_sizes_within(bucket->dims, largest->dims)) continue;
    if (bucket->arena_bytes > arena) arena = bucket->arena_bytes;
    if (bucket->scratch_bytes > scratch) scratch = bucket->scratch_bytes;
  }
  const uint64_t scratch_offset = round_up(arena, SCRATCH_ALIGNMENT);
  *reach = (Reach){largest->dims, scratch_offset, scratch_offset + scratch};
  return KIME_OK;
}

kime_status kime_arena_bytes(const kime_plan *plan, const int64_t *most_sizes, size_t *bytes) {
  REQUIRE(plan);
  REQUIRE(bytes);
  Reach reach;
  TRY(find_reach(plan->program, most_sizes, &reach));
  *bytes = reach.bytes;
  return KIME_OK;
}

Frame kime_fixed_frame(const kime_context *context, const Bucket *bucket) {
  Frame frame = context->frame;
  for (int32_t i = 0; i < DIM_COUNT; i++) frame.variables[VARIABLE_DIMS + i] = bucket->dims[i];
  return frame;
}

/* Node by node, since a capture would make other threads' synchronisations fail. */
static kime_status build_graph(kime_context *context, const Bucket *bucket, BucketWork *work) {
  const Frame frame = kime_fixed_frame(context, bucket);
  const CUfunction *functions = context->plan->functions;
  TRY(DRIVER(cuGraphCreate, &work->description, 0));
  TRY(kime_launcher_bind(&context->spare, bucket->inward, &frame));
  TRY(kime_launcher_append(&context->spare, functions, work->description, &work->mover, false));
  CUgraphNode last = work->mover;
  for (int32_t i = 0; i < bucket->step_count; i++) {
    TRY(kime_launcher_bind(&context->spare, &bucket->steps[i], &frame));
    /* Kernels read the sizes early, so none may start before the mover has ended. */
    TRY(kime_launcher_append(&context->spare, functions, work->description, &last, last != work->mover));
  }
  TRY(DRIVER(cuGraphInstantiateWithFlags, &work->graph, work->description, 0));
  return DRIVER(cuGraphUpload, work->graph, context->stream); /* or its first launch would */
}

static kime_status build_launchers(const Bucket *bucket, BucketWork *work) {
  if (!(work->launchers = calloc((size_t)bucket->step_count + 1, sizeof *work->launchers)))
    return kime_no_host_memory();
  for (int32_t i = 0; i < bucket->step_count; i++)
    TRY(kime_launcher_create(&work->launchers[i], bucket->steps[i].launch->argument_count));
  return KIME_OK;
}

static kime_status place_arena(kime_context *context, const kime_context_options *options, const Reach *reach) {
  uint64_t arena = (uintptr_t)options->arena;
  if (!arena) {
    TRY(kime_allocate(&context->own_arena, reach->bytes, "an arena"));
    arena = context->own_arena;
  } else if (arena % ARENA_ALIGNMENT) {
    return kime_fail(KIME_BAD_ARGUMENT, "the arena is not aligned to %d bytes", ARENA_ALIGNMENT);
  } else if (options->arena_bytes < reach->bytes) {
    return kime_fail(KIME_BAD_ARGUMENT, "the arena has %zu bytes, and these buckets need %zu", options->arena_bytes,
                     (size_t)reach->bytes);
  }
  context->frame.bases[BASE_ARENA] = arena;
  context->frame.bases[BASE_SCRATCH] = arena + reach->scratch_offset;
  return KIME_OK;
}

static kime_status check_stream(const kime_plan *plan, CUstream stream) {
  if (stream == CU_STREAM_PER_THREAD)
    return kime_fail(KIME_BAD_ARGUMENT, "a context cannot use the per-thread stream, which a refit on another thread "
                                        "could not wait for; create a stream");
  TRY(kime_refuse_capture(stream, "create a context for a stream"));
  CUcontext owner;
  TRY(DRIVER(cuStreamGetCtx, stream, &owner));
  if (owner == plan->cuda) return KIME_OK;
  return kime_fail(KIME_BAD_ARGUMENT, "the stream does not belong to the primary context of the plan's GPU");
}

static kime_status build(kime_context *context, const kime_context_options *options) {
  const Program *program = context->plan->program;
  Reach reach;
  TRY(check_stream(context->plan, context->stream));
  TRY(find_reach(program, options->most_sizes, &reach));
  TRY(place_arena(context, options, &reach));
  TRY(kime_faults_create(&context->faults));
  context->frame.bases[BASE_FAULT] = (uintptr_t)context->faults;
  if (kime_tables.description.has_device_sizes) {
    TRY(kime_launcher_create(&context->inward, MOST_ARGUMENTS));
    TRY(kime_launcher_create(&context->spare, MOST_ARGUMENTS));
  }
  if (!(context->work = calloc((size_t)program->bucket_count, sizeof *context->work))) return kime_no_host_memory();
  for (int32_t i = 0; i < program->bucket_count; i++) {
    const Bucket *bucket = &program->buckets[i];
    BucketWork *work = &context->work[i];
    if (!kime_sizes_within(bucket->dims, reach.dims)) continue;
    TRY(bucket->inward ? build_graph(context, bucket, work) : build_launchers(bucket, work));
    work->is_built = true;
  }
  return DIM_COUNT > 0 ? KIME_OK : kime_set_sizes(context, NULL, 0);
}

static void destroy(kime_context *context) {
  const Program *program = context->plan->program;
  CUstreamCaptureMode mode;
  if (kime_enter(context->plan->cuda, &mode) == KIME_OK) {
    for (int32_t i = 0; context->work && i < program->bucket_count; i++) {
      if (context->work[i].graph) kime_driver.cuGraphExecDestroy(context->work[i].graph);
      if (context->work[i].description) kime_driver.cuGraphDestroy(context->work[i].description);
    }
    if (context->own_arena) kime_driver.cuMemFree(context->own_arena);
    kime_faults_destroy(context->faults);
    kime_leave(mode);
  }
  for (int32_t i = 0; context->work && i < program->bucket_count; i++) {
    Launcher *launchers = context->work[i].launchers;
    for (int32_t step = 0; launchers && step < program->buckets[i].step_count; step++)
      kime_launcher_destroy(&launchers[step]);
    free(launchers);
  }
  kime_launcher_destroy(&context->inward);
  kime_launcher_destroy(&context->spare);
  free(context->work);
}

kime_status kime_create_context(kime_plan *plan, void *stream, const kime_context_options *options,
                                kime_context **context) {
  static const kime_context_options defaults;
  REQUIRE(context);
  *context = NULL;
  REQUIRE(plan);
  kime_context *created = malloc(sizeof *created);
  if (!created) return kime_no_host_memory();
  *created = (kime_context){.plan = plan, .stream = stream, .frame = plan->frame};
  CUstreamCaptureMode mode;
  kime_status status = kime_enter(plan->cuda, &mode);
  if (status == KIME_OK) {
    status = build(created, options ? options : &defaults);
    kime_leave(mode);
  }
  if (status != KIME_OK) {
    destroy(created);
    free(created);
    return status;
  }
  pthread_mutex_init(&created->lock, NULL);
  pthread_mutex_lock(&plan->lock);
  created->next = plan->contexts;
  plan->contexts = *context = created;
  pthread_mutex_unlock(&plan->lock);
  return KIME_OK;
}

static kime_status wait_for(const kime_context *context) {
  CUstreamCaptureMode mode;
  TRY(kime_enter(context->plan->cuda, &mode));
  kime_status status = kime_refuse_capture(context->stream, "wait for a stream");
  if (status == KIME_OK) status = DRIVER(cuStreamSynchronize, context->stream);
  kime_leave(mode);
  return status;
}

kime_status kime_synchronize(kime_context *context) {
  REQUIRE(context);
  TRY(wait_for(context));
  return kime_faults_take(context->faults);
}

void kime_free_context(kime_context *context) {
  if (!context) return;
  kime_plan *plan = context->plan;
  wait_for(context);
  destroy(context); /* while it is listed, and so keeps the plan alive */
  pthread_mutex_lock(&plan->lock);
  kime_context **link = &plan->contexts;
  while (*link != context) link = &(*link)->next;
  *link = context->next;
  if (plan->state_owner == context) plan->state_owner = NULL;
  const bool was_last = plan->is_abandoned && !plan->contexts;
  pthread_mutex_unlock(&plan->lock);
  pthread_mutex_destroy(&context->lock);
  free(context);
  if (was_last) kime_destroy_plan(plan);
}
