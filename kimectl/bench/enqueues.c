/* The host's time for bursts of an exported plan's calls, with nothing of Python's between them. */
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include "kime_plan.h"

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

/* A call has a row of words: its sizes, and then each tensor's address and bytes. */
static kime_status call(kime_context *context, const int64_t **words) {
  const kime_description *described = kime_describe();
  kime_status status = kime_set_sizes(context, *words, described->dim_count);
  *words += described->dim_count;
  for (int32_t i = 0; i < described->input_count + described->output_count && status == KIME_OK; i++, *words += 2)
    status = kime_bind(context, i, (const void *)(uintptr_t)(*words)[0], (size_t)(*words)[1]);
  return status == KIME_OK ? kime_enqueue(context) : status;
}

/* Writes each burst's microseconds for a call into `times`. */
kime_status time_enqueues(const char *path, int32_t device, int32_t bursts, int32_t calls, const int64_t *words,
                          double *times) {
  kime_plan *plan = NULL;
  kime_context *context = NULL;
  kime_status status = kime_load(path, device, NULL, &plan);
  if (status == KIME_OK) status = kime_create_context(plan, NULL, NULL, &context);
  for (int32_t burst = 0; burst < bursts && status == KIME_OK; burst++) {
    const double started = microseconds();
    for (int32_t i = 0; i < calls && status == KIME_OK; i++) status = call(context, &words);
    times[burst] = (microseconds() - started) / calls;
    if (status == KIME_OK) status = kime_synchronize(context);
  }
  kime_free_context(context);
  kime_free(plan);
  return status;
}
