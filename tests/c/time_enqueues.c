/* The host's time for a burst of calls, with nothing of Python's between them. */
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include "kime_plan.h"

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

/* Each call has a row of `words`: its sizes, and then each tensor's address and bytes. With no rows, they all repeat
 * the context's last call. */
__attribute__((visibility("default"))) kime_status time_enqueues(kime_context *context, int32_t calls,
                                                                 const int64_t *words, double *each) {
  const kime_description *described = kime_describe();
  const int32_t tensors = described->input_count + described->output_count;
  kime_status status = kime_synchronize(context);
  const double started = microseconds();
  for (int32_t call = 0; call < calls && status == KIME_OK; call++) {
    if (words) {
      status = kime_set_sizes(context, words, described->dim_count);
      words += described->dim_count;
      for (int32_t i = 0; i < tensors && status == KIME_OK; i++, words += 2)
        status = kime_bind(context, i, (const void *)(uintptr_t)words[0], (size_t)words[1]);
    }
    if (status == KIME_OK) status = kime_enqueue(context);
  }
  *each = (microseconds() - started) / calls;
  return status == KIME_OK ? kime_synchronize(context) : status;
}
