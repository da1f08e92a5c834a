/* Finding and verifying the weights in a plan file. Neither code nor launches are ever taken from it.
 *
 * The file is read and not mapped, so one that shrinks meanwhile gives an error and no signal. */
#ifndef KIME_PLAN_FILE_H
#define KIME_PLAN_FILE_H

#include <time.h>

#include "json.h"
#include "tables.h"

typedef struct {
  Text name, dtype, shape, sha256;
  uint64_t start, stop; /* from the end of the header */
} FileTensor;

typedef struct {
  const char *path;
  int descriptor;
  uint64_t bytes, header_bytes;
  struct timespec modified;
  char *header;
  FileTensor *tensors; /* sorted by name */
  size_t tensor_count;
} PlanFile;

/* Verifies the header, and that it is this plan's. Close the file whatever the result. */
kime_status kime_file_open(PlanFile *file, const char *path);
void kime_file_close(PlanFile *file);

/* Verifies every tensor, and that the file has all the weights, or with `partial`, some. */
kime_status kime_file_verify(const PlanFile *file, bool partial);

/* NULL if the file has no values for it. */
const FileTensor *kime_file_weight(const PlanFile *file, int32_t weight);
kime_status kime_file_read(const PlanFile *file, const FileTensor *tensor, uint64_t offset, void *buffer, size_t bytes);
/* Refuses a file that has been written to since it was opened. */
kime_status kime_file_unchanged(const PlanFile *file);

#endif
