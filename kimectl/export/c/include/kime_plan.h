/* The interface of one exported plan, for C, C++ and any language that can call C.
 *
 * Any number of threads may use a plan at once. A context serves one stream, and one thread at a time.
 * Streams are CUstream or cudaStream_t, and all memory belongs to the GPU's primary context, which the CUDA
 * runtime uses too. No function aborts or prints. */
#ifndef KIME_PLAN_H
#define KIME_PLAN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef enum kime_status {
  KIME_OK = 0,
  KIME_BAD_ARGUMENT = 1,
  KIME_UNREADABLE_FILE = 2,
  KIME_DAMAGED_FILE = 3,
  KIME_FOREIGN_FILE = 4,  /* another plan's, or no plan at all */
  KIME_NO_WEIGHTS = 5,    /* the file is stripped, or the loaded plan still lacks values */
  KIME_NO_GPU = 6,        /* no driver, no such device, or none that this plan was compiled for */
  KIME_OUT_OF_MEMORY = 7,
  KIME_DRIVER_ERROR = 8,
  KIME_DEVICE_FAULT = 9,  /* a kernel met a value that it could not use, such as an id outside its table */
  KIME_STALE_STATE = 10,  /* the state holds, or would hold, what other weights computed */
  KIME_IN_CAPTURE = 11    /* this cannot be done while a stream is being captured */
} kime_status;

/* The message of this thread's last failure. It lasts until the thread's next one. */
const char *kime_last_error(void);

/* ---- Describing. None of these needs a GPU. ---- */

typedef struct kime_dim {
  const char *name;
  int64_t usual; /* of a call, the smallest bucket's size; of the state, the default */
  int64_t most;
} kime_dim;

typedef struct kime_tensor {
  const char *name;
  const char *dtype; /* as a spec spells it, such as "bf16" */
  int32_t element_bytes;
  int32_t rank;
  const int64_t *shape; /* -1 where an extent depends on the sizes */
} kime_tensor;

typedef struct kime_description {
  const char *name;
  const char *key;
  const char *architectures;
  const kime_tensor *tensors; /* the inputs, and then the outputs */
  const kime_tensor *weights; /* as a plan file holds them: a quantised one is its small form, in u8 */
  const kime_dim *dims;
  const kime_dim *state_dims;
  int32_t input_count, output_count, weight_count, dim_count, state_dim_count;
  int32_t has_state;
  int32_t has_device_sizes;
} kime_description;

const kime_description *kime_describe(void);

/* An index into `tensors` or `dims`, or -1. */
int32_t kime_find_tensor(const char *name);
int32_t kime_find_dim(const char *name);

/* A tensor's extents and bytes, given a size for each dim. Either result may be NULL. */
kime_status kime_tensor_shape(int32_t tensor, const int64_t *sizes, int64_t *shape, size_t *bytes);

/* Verifies every byte of a plan file, and that it is this plan with all its weights. */
kime_status kime_check_file(const char *path);

/* Copies out a file that the plan file carries, such as "tokenizer.json". With no buffer, it gives only the length. */
kime_status kime_read_asset(const char *path, const char *name, void *buffer, size_t capacity, size_t *bytes);

/* ---- Plans ---- */

typedef struct kime_plan kime_plan;

/* Loads the code onto a GPU, with the weights of any plan file that has this key. With no path, a refit must
 * supply them. `state_sizes` has a size for each of `state_dims`, or is NULL for their defaults. */
kime_status kime_load(const char *path, int32_t device, const int64_t *state_sizes, kime_plan **plan);

/* The memory is released once the plan's contexts have been freed too. */
void kime_free(kime_plan *plan);

enum {
  KIME_REFIT_PARTIAL = 1,    /* the weights that are not given keep their values */
  KIME_REFIT_KEEP_STATE = 2, /* calls may go on with the state that the old weights computed */
  KIME_REFIT_UNCHECKED = 4   /* values in memory are not searched for NaN */
};

/* Replaces the weights in place, so captured graphs stay valid. It waits for the contexts' streams, and returns
 * when it is done. A file that is refused changes nothing. */
kime_status kime_refit(kime_plan *plan, const char *path, uint32_t flags);

typedef struct kime_values {
  const char *name;
  const void *data; /* dense, in the shape and dtype that `weights` describes */
  size_t bytes;
  int32_t on_device;
} kime_values;

/* The same from memory. Values on the device are read after the work that is already in `stream`. */
kime_status kime_refit_weights(kime_plan *plan, const kime_values *values, size_t count, uint32_t flags, void *stream);

/* ---- Contexts ---- */

typedef struct kime_context kime_context;

/* Zeros are the defaults. */
typedef struct kime_context_options {
  const int64_t *most_sizes; /* for each dim; larger buckets then take no memory and no time to build */
  void *arena;               /* device memory of yours, aligned to 256 bytes, which must outlast the context */
  size_t arena_bytes;
} kime_context_options;

/* What a context with these `most_sizes`, which may be NULL, needs. */
kime_status kime_arena_bytes(const kime_plan *plan, const int64_t *most_sizes, size_t *bytes);

/* Allocates and builds all that calls in `stream` will need. `options` may be NULL. */
kime_status kime_create_context(kime_plan *plan, void *stream, const kime_context_options *options,
                                kime_context **context);

/* Waits for the stream. Call it BEFORE destroying the stream: the driver can hang if a stream is destroyed with
 * overlapping launches in it. Graphs that captured the context's calls must not be replayed afterwards. */
void kime_free_context(kime_context *context);

/* Sizes and bindings last from call to call. One that is refused is left unset. */
kime_status kime_set_sizes(kime_context *context, const int64_t *sizes, int32_t count);

/* `address` is dense and aligned to 16 bytes, and has room for `bytes`. With `has_device_sizes`, an output that is
 * bound to NULL is not copied out. */
kime_status kime_bind(kime_context *context, int32_t tensor, const void *address, size_t bytes);

/* Puts one call in the stream. It neither allocates nor waits, and can be captured. A captured call uses the
 * context's arena, so replay it in the context's stream, or order it with that stream. */
kime_status kime_enqueue(kime_context *context);

/* Waits for the stream, and returns and clears any fault of its calls. Until then, enqueueing returns that fault. */
kime_status kime_synchronize(kime_context *context);

/* Zeroes the plan's state in the context's stream, after all earlier calls and before all later ones. */
kime_status kime_reset_state(kime_context *context);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
