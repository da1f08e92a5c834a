/* Where kernels report a value that they cannot use. It is pinned, so looking takes no call of the driver. */
#ifndef KIME_FAULTS_H
#define KIME_FAULTS_H

#include "kime_plan.h"

typedef struct {
  volatile int64_t kind; /* 0 for none, and -1 while it is being written */
  volatile int64_t value, limit;
} FaultRecord;

kime_status kime_faults_create(FaultRecord **record);
void kime_faults_destroy(FaultRecord *record);
/* Any whole report, as an error whose message ends with `advice`. */
kime_status kime_faults_peek(const FaultRecord *record, const char *advice);
/* The same, and it makes room for the next. No kernel that reports there may be running. */
kime_status kime_faults_take(FaultRecord *record);

#endif
