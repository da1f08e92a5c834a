#include "faults.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#include "driver.h"
#include "tables.h"

kime_status kime_faults_create(FaultRecord **record) {
  void *memory;
  TRY(DRIVER(cuMemHostAlloc, &memory, sizeof **record, 0));
  *record = memory;
  (*record)->kind = 0;
  return KIME_OK;
}

void kime_faults_destroy(FaultRecord *record) {
  if (record) kime_driver.cuMemFreeHost(record);
}

kime_status kime_faults_peek(const FaultRecord *record, const char *advice) {
  enum { ID_OUTSIDE = 1, SATURATED = 10 };
  int64_t kind = record->kind;
  if (kind <= 0) return KIME_OK;
  atomic_thread_fence(memory_order_acquire);
  if (kind == ID_OUTSIDE && record->value == INT64_C(1) << 53) kind = SATURATED;
  const char *pattern =
      kind <= kime_tables.fault_count ? kime_tables.faults[kind - 1] : "a kernel refused the value \1";
  char text[256];
  size_t length = 0;
  for (; *pattern && length < sizeof text - sizeof "-9223372036854775808"; pattern++) {
    const int64_t number = *pattern == 1 ? record->value : record->limit;
    if (*pattern != 1 && *pattern != 2) text[length++] = *pattern;
    else length += (size_t)snprintf(text + length, sizeof text - length, "%" PRId64, number);
  }
  return kime_fail(KIME_DEVICE_FAULT, "%.*s%s", (int)length, text, advice);
}

kime_status kime_faults_take(FaultRecord *record) {
  const kime_status status = kime_faults_peek(record, "");
  if (status != KIME_OK) record->kind = 0;
  return status;
}
