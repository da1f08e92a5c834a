/* Each thread's last error. */
#ifndef KIME_ERRORS_H
#define KIME_ERRORS_H

#include "kime_plan.h"

/* Sets the message, and returns `status`. */
kime_status kime_fail(kime_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));

kime_status kime_no_host_memory(void);

#define TRY(call)                       \
  do {                                  \
    const kime_status tried = (call);   \
    if (tried != KIME_OK) return tried; \
  } while (0)

#define REQUIRE(pointer)                                                                   \
  do {                                                                                     \
    if (!(pointer)) return kime_fail(KIME_BAD_ARGUMENT, "%s: `%s` is NULL", __func__, #pointer); \
  } while (0)

#endif
