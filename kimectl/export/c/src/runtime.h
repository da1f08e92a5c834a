/* A loaded plan and its contexts. plan.c, weights.c, context.c and enqueue.c share these.
 *
 * An enqueue holds its context's lock or, if the plan has state, the plan's. A refit takes the plan's,
 * and then every context's. */
#ifndef KIME_RUNTIME_H
#define KIME_RUNTIME_H

#include <pthread.h>

#include "faults.h"
#include "launcher.h"
#include "plan_file.h"

struct kime_plan {
  const Program *program;
  CUdevice device;
  CUcontext cuda;
  CUmodule *modules;
  CUfunction *functions;
  CUstream stream; /* for loading and refitting */
  CUdeviceptr weights, state;
  CUdeviceptr tables[WEIGHT_COUNT + 1]; /* of the lossless weights whose spills do not fit their slots */
  uint64_t state_bytes;
  FaultRecord *faults; /* of the folds */
  Frame frame;         /* with what all contexts share */

  pthread_mutex_t lock;
  kime_context *contexts;
  bool is_abandoned; /* by its owner, so that it goes with its last context */
  bool has_values[WEIGHT_COUNT + 1], has_all_values;
  bool state_is_used;        /* since the load or the last reset */
  bool state_is_stale;       /* earlier weights computed it */
  kime_context *state_owner; /* the last to touch the state */
  CUevent handover;          /* orders the next owner after it */
};

typedef struct {
  bool is_built;
  CUgraphExec graph;   /* with movers */
  CUgraph description; /* of that graph, kept since `mover` is a node of it */
  CUgraphNode mover;
  bool is_stale;       /* that node lacks the call's sizes or addresses */
  Launcher *launchers; /* without movers: one for each step */
} BucketWork;

typedef enum { CHANGED_NOTHING, CHANGED_ADDRESSES, CHANGED_SIZES } Change;

typedef struct {
  bool is_bound;
  uint64_t capacity, bytes;
} Binding;

struct kime_context {
  kime_plan *plan;
  kime_context *next;
  pthread_mutex_t lock;
  CUstream stream;
  CUdeviceptr own_arena;
  FaultRecord *faults;
  BucketWork *work; /* for each of the program's buckets */
  Launcher inward;  /* the mover, at the call's sizes and addresses */
  Launcher spare;   /* for steps that are bound, used once and forgotten */
  bool was_captured;

  Frame frame;
  const Bucket *bucket; /* NULL while the sizes are unset */
  Binding bindings[TENSOR_COUNT];
  bool has_work; /* at these sizes */
  Change change; /* since the launchers were last bound */
};

static inline uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

/* Releases all that it has, even if its load failed half way. */
void kime_destroy_plan(kime_plan *plan);
/* From a verified file, or with none, only the folds of a plan that has no weights. */
kime_status kime_write_file(kime_plan *plan, const PlanFile *file, uint32_t flags);
/* The context's frame at a bucket's own sizes, as the steps between the movers are bound. */
Frame kime_fixed_frame(const kime_context *context, const Bucket *bucket);

#endif
