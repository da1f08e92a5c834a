/* Writing weights into their layouts on the device. Loading and refitting share it. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* Where a weight's new values are. With neither, it keeps its old ones. */
typedef struct {
  const FileTensor *stored;
  const kime_values *given;
  /* Of a lossless weight: the spills that its next table holds, and that table until the plan takes it. */
  uint32_t spills;
  CUdeviceptr table;
} Source;

/* The start of a lossless weight's slot. Kernels find its table here, so no launch changes when that moves. */
typedef struct {
  uint64_t table;
  uint32_t cells, spills;
} SlotHeader;

typedef enum { MODE_PACK, MODE_COUNT } Mode;

typedef struct {
  kime_plan *plan;
  const PlanFile *file;
  Source *sources; /* for each weight */
  uint32_t flags;
  CUstream stream;
  Launcher launcher;
  void *host_rows; /* pinned room for a chunk, and the same on the device */
  CUdeviceptr device_rows;
} Refit;

static bool is_given(const Source *source) { return source->stored || source->given; }

static bool is_on_device(const Source *source) { return source->given && source->given->on_device; }

static uint64_t row_bytes(const StoredWeight *weight) {
  return weight->bytes ? weight->bytes / (uint64_t)weight->rows : 0;
}

static uint64_t chunk_bytes(const StoredWeight *weight) { return row_bytes(weight) * (uint64_t)weight->chunk_rows; }

static bool is_searched(const Refit *refit, int32_t weight) {
  return refit->sources[weight].given && kime_tables.weights[weight].least_nan &&
         !(refit->flags & KIME_REFIT_UNCHECKED);
}

static kime_status allocate_staging(Refit *refit) {
  uint64_t on_host = 0, on_device = 0;
  for (int32_t i = 0; i < WEIGHT_COUNT; i++) {
    const uint64_t bytes = chunk_bytes(&kime_tables.weights[i]);
    const bool is_uploaded = is_given(&refit->sources[i]) && !is_on_device(&refit->sources[i]);
    if (is_uploaded && bytes > on_device) on_device = bytes;
    if ((is_uploaded || is_searched(refit, i)) && bytes > on_host) on_host = bytes;
  }
  if (on_host) TRY(DRIVER(cuMemHostAlloc, &refit->host_rows, on_host, 0));
  TRY(kime_allocate(&refit->device_rows, on_device, "uploading weights"));
  return kime_launcher_create(&refit->launcher, MOST_ARGUMENTS);
}

/* ---- Looking for NaN ---- */

/* Without their signs, floats sort as their bits do, and NaN is above all others. */
#define RETURN_HAS_NAN(Bits)                                      \
  {                                                               \
    Bits largest = 0;                                             \
    for (uint64_t i = 0; i < bytes; i += sizeof(Bits)) {          \
      Bits bits;                                                  \
      memcpy(&bits, (const char *)data + i, sizeof bits);         \
      bits &= (Bits)-1 >> 1;                                      \
      largest = bits > largest ? bits : largest;                  \
    }                                                             \
    return largest >= kime_tables.weights[weight].least_nan;      \
  }

static bool has_nan(int32_t weight, const void *data, uint64_t bytes) {
  switch (kime_tables.description.weights[weight].element_bytes) {
    case 1: RETURN_HAS_NAN(uint8_t)
    case 2: RETURN_HAS_NAN(uint16_t)
    case 4: RETURN_HAS_NAN(uint32_t)
    default: RETURN_HAS_NAN(uint64_t)
  }
}

static kime_status refuse_nan(const Refit *refit, int32_t weight) {
  const kime_values *given = refit->sources[weight].given;
  const uint64_t chunk = chunk_bytes(&kime_tables.weights[weight]);
  for (uint64_t done = 0; done < given->bytes; done += chunk) {
    const uint64_t bytes = given->bytes - done < chunk ? given->bytes - done : chunk;
    const void *part = (const char *)given->data + done;
    if (given->on_device) {
      TRY(DRIVER(cuMemcpyDtoHAsync, refit->host_rows, (uintptr_t)part, bytes, refit->stream));
      TRY(DRIVER(cuStreamSynchronize, refit->stream));
      part = refit->host_rows;
    }
    if (has_nan(weight, part, bytes))
      return kime_fail(KIME_BAD_ARGUMENT, "the weight '%s' has NaN; did its training diverge?", given->name);
  }
  return KIME_OK;
}

/* ---- Writing ---- */

static kime_status run_step(Refit *refit, const Step *step, const Frame *frame) {
  TRY(kime_launcher_bind(&refit->launcher, step, frame));
  return kime_launcher_run(&refit->launcher, refit->plan->functions, refit->stream, false);
}

static kime_status pack_rows(Refit *refit, const Slot *slot, uint64_t address, int64_t first, int64_t rows, Mode mode) {
  const StoredWeight *weight = &kime_tables.weights[slot->weight];
  Frame frame = refit->plan->frame;
  frame.bases[BASE_LOGICAL] = address;
  frame.variables[VARIABLE_FIRST] = first;
  frame.variables[VARIABLE_ROWS] = rows;
  frame.variables[VARIABLE_ROW_STRIDE] = weight->columns;
  frame.variables[VARIABLE_COLUMN_STRIDE] = 1;
  frame.variables[VARIABLE_DTYPE] = weight->dtype_code;
  frame.variables[VARIABLE_CHECK] = mode;
  return run_step(refit, &slot->pack, &frame);
}

static kime_status pack_slot(Refit *refit, const Slot *slot, Mode mode) {
  const StoredWeight *weight = &kime_tables.weights[slot->weight];
  const Source *source = &refit->sources[slot->weight];
  if (is_on_device(source)) return pack_rows(refit, slot, (uintptr_t)source->given->data, 0, weight->rows, mode);
  for (int64_t first = 0; first < weight->rows; first += weight->chunk_rows) {
    const int64_t rows = weight->rows - first < weight->chunk_rows ? weight->rows - first : weight->chunk_rows;
    const uint64_t offset = (uint64_t)first * row_bytes(weight), bytes = (uint64_t)rows * row_bytes(weight);
    if (source->given) memcpy(refit->host_rows, (const char *)source->given->data + offset, bytes);
    else TRY(kime_file_read(refit->file, source->stored, offset, refit->host_rows, bytes));
    TRY(DRIVER(cuMemcpyHtoDAsync, refit->device_rows, refit->host_rows, bytes, refit->stream));
    TRY(pack_rows(refit, slot, refit->device_rows, first, rows, mode));
    TRY(DRIVER(cuStreamSynchronize, refit->stream)); /* the next chunk takes this one's place */
  }
  return KIME_OK;
}

static CUdeviceptr slot_address(const Refit *refit, const Slot *slot) { return refit->plan->weights + slot->offset; }

static uint64_t table_bytes(uint32_t spills) {
  const uint64_t bytes = ((uint64_t)spills + 1) * CELL_BYTES; /* no group has the first cell */
  return bytes > SLOT_TABLE_BYTES ? bytes : SLOT_TABLE_BYTES;
}

/* Runs a lossless weight's packing, and waits for the count of its spills. Only packing uses that count. */
static kime_status pack_and_count(Refit *refit, const Slot *slot, Mode mode, uint32_t *spills) {
  const CUdeviceptr count = slot_address(refit, slot) + offsetof(SlotHeader, spills);
  TRY(DRIVER(cuMemsetD8Async, count, 0, sizeof *spills, refit->stream));
  TRY(pack_slot(refit, slot, mode));
  TRY(DRIVER(cuMemcpyDtoHAsync, spills, count, sizeof *spills, refit->stream));
  return DRIVER(cuStreamSynchronize, refit->stream);
}

/* A few spills fit the slot itself. */
static kime_status reserve_table(Source *source, uint32_t spills) {
  source->spills = spills;
  const uint64_t bytes = table_bytes(spills);
  return kime_allocate(&source->table, bytes > SLOT_TABLE_BYTES ? bytes : 0, "a lossless weight's outliers");
}

static bool has_any_values(const kime_plan *plan) {
  for (int32_t i = 0; i < WEIGHT_COUNT; i++)
    if (plan->has_values[i]) return true;
  return false;
}

/* Changes no weight, so that a lack of memory leaves them whole. */
static kime_status reserve_tables(Refit *refit) {
  const Program *program = refit->plan->program;
  for (int32_t i = 0; i < program->slot_count; i++) {
    const Slot *slot = &program->slots[i];
    Source *source = &refit->sources[slot->weight];
    uint32_t spills;
    if (!is_given(source) || !slot->is_lossless) continue;
    TRY(pack_and_count(refit, slot, MODE_COUNT, &spills));
    TRY(reserve_table(source, spills));
  }
  return KIME_OK;
}

/* While no call runs. If its table proves too small, it packs again with a larger one. */
static kime_status write_lossless(Refit *refit, const Slot *slot) {
  Source *source = &refit->sources[slot->weight];
  CUdeviceptr *table = &refit->plan->tables[slot->weight];
  const CUdeviceptr address = slot_address(refit, slot);
  for (;;) {
    if (*table) {
      TRY(DRIVER(cuStreamSynchronize, refit->stream)); /* the caller's replays may be in it */
      kime_driver.cuMemFree(*table);
    }
    *table = source->table;
    source->table = 0;
    const SlotHeader header = {*table ? *table : address, (uint32_t)(table_bytes(source->spills) / CELL_BYTES), 0};
    uint32_t spills;
    TRY(DRIVER(cuMemcpyHtoDAsync, address, &header, sizeof header, refit->stream));
    TRY(pack_and_count(refit, slot, MODE_PACK, &spills));
    if (spills < header.cells) return KIME_OK;
    TRY(reserve_table(source, spills));
  }
}

static kime_status write_slot(Refit *refit, const Slot *slot) {
  if (!is_given(&refit->sources[slot->weight]) || !kime_tables.weights[slot->weight].bytes) return KIME_OK;
  return slot->is_lossless ? write_lossless(refit, slot) : pack_slot(refit, slot, MODE_PACK);
}

static bool has_all_values(const kime_plan *plan) {
  for (int32_t i = 0; i < WEIGHT_COUNT; i++)
    if (!plan->has_values[i]) return false;
  return true;
}

static void mark_values(const Refit *refit, bool are_sound) {
  for (int32_t i = 0; i < WEIGHT_COUNT; i++)
    if (is_given(&refit->sources[i])) refit->plan->has_values[i] = are_sound;
  refit->plan->has_all_values = has_all_values(refit->plan);
}

static kime_status write_all(Refit *refit) {
  kime_plan *plan = refit->plan;
  const Program *program = plan->program;
  for (int32_t i = 0; i < program->slot_count; i++) TRY(write_slot(refit, &program->slots[i]));
  for (int32_t i = 0; plan->has_all_values && i < program->fold_count; i++)
    TRY(run_step(refit, &program->folds[i], &plan->frame));
  /* A plan's kernels read weights before the kernel ahead has ended, but never overtake a memset. */
  TRY(DRIVER(cuMemsetD8Async, plan->frame.bases[BASE_FLAG], 0, sizeof(int32_t), refit->stream));
  TRY(DRIVER(cuStreamSynchronize, refit->stream));
  TRY(kime_faults_take(plan->faults));
  return refit->file ? kime_file_unchanged(refit->file) : KIME_OK;
}

static bool spoils_state(const Refit *refit) { return STATE_COUNT > 0 && !(refit->flags & KIME_REFIT_KEEP_STATE); }

/* With the plan's lock held. */
static kime_status check_contexts(const Refit *refit) {
  for (const kime_context *context = refit->plan->contexts; context; context = context->next) {
    TRY(kime_refuse_capture(context->stream, "wait for a context's stream to refit"));
    if (spoils_state(refit) && context->was_captured)
      return kime_fail(KIME_STALE_STATE,
                       "a graph has captured %s, and its replays would go on with state that the old weights computed; "
                       "refit with KIME_REFIT_KEEP_STATE, and then reset the state or start each sequence again",
                       kime_tables.description.name);
  }
  return KIME_OK;
}

/* With all the locks held. */
static kime_status write_between_calls(Refit *refit) {
  kime_plan *plan = refit->plan;
  TRY(check_contexts(refit));
  for (const kime_context *context = plan->contexts; context; context = context->next)
    TRY(DRIVER(cuStreamSynchronize, context->stream));
  if (has_any_values(plan)) TRY(reserve_tables(refit)); /* a load has nothing to protect */
  if (refit->file) TRY(kime_file_unchanged(refit->file));
  if (spoils_state(refit) && plan->state_is_used) plan->state_is_stale = true;
  mark_values(refit, true);
  const kime_status status = write_all(refit);
  if (status != KIME_OK) { /* they are neither old nor new now, so no call may use them */
    kime_driver.cuStreamSynchronize(refit->stream);
    mark_values(refit, false);
  }
  return status;
}

static kime_status check_and_write(Refit *refit) {
  kime_plan *plan = refit->plan;
  TRY(kime_refuse_capture(refit->stream, "refit in a stream"));
  pthread_mutex_lock(&plan->lock);
  const kime_status early = check_contexts(refit); /* so that a refusal costs no allocation and no search */
  pthread_mutex_unlock(&plan->lock);
  TRY(early);
  TRY(allocate_staging(refit));
  for (int32_t i = 0; i < WEIGHT_COUNT; i++)
    if (is_searched(refit, i)) TRY(refuse_nan(refit, i));
  pthread_mutex_lock(&plan->lock);
  for (kime_context *context = plan->contexts; context; context = context->next) pthread_mutex_lock(&context->lock);
  const kime_status status = write_between_calls(refit);
  for (kime_context *context = plan->contexts; context; context = context->next) pthread_mutex_unlock(&context->lock);
  pthread_mutex_unlock(&plan->lock);
  return status;
}

static kime_status carry_out(Refit *refit) {
  CUstreamCaptureMode mode;
  TRY(kime_enter(refit->plan->cuda, &mode));
  const kime_status status = check_and_write(refit);
  kime_launcher_destroy(&refit->launcher);
  if (refit->host_rows) kime_driver.cuMemFreeHost(refit->host_rows);
  if (refit->device_rows) kime_driver.cuMemFree(refit->device_rows);
  for (int32_t i = 0; i < WEIGHT_COUNT; i++)
    if (refit->sources[i].table) kime_driver.cuMemFree(refit->sources[i].table);
  kime_leave(mode);
  return status;
}

/* ---- From a file, or from memory ---- */

static kime_status check_flags(uint32_t flags) {
  const uint32_t unknown = flags & ~(uint32_t)(KIME_REFIT_PARTIAL | KIME_REFIT_KEEP_STATE | KIME_REFIT_UNCHECKED);
  return unknown ? kime_fail(KIME_BAD_ARGUMENT, "a refit has no flag %#" PRIx32, unknown) : KIME_OK;
}

kime_status kime_write_file(kime_plan *plan, const PlanFile *file, uint32_t flags) {
  Refit refit = {.plan = plan, .file = file, .flags = flags, .stream = plan->stream};
  if (!(refit.sources = calloc(WEIGHT_COUNT + 1, sizeof *refit.sources))) return kime_no_host_memory();
  for (int32_t i = 0; i < WEIGHT_COUNT; i++) refit.sources[i].stored = kime_file_weight(file, i);
  const kime_status status = carry_out(&refit);
  free(refit.sources);
  return status;
}

kime_status kime_refit(kime_plan *plan, const char *path, uint32_t flags) {
  REQUIRE(plan);
  REQUIRE(path);
  TRY(check_flags(flags));
  PlanFile file;
  kime_status status = kime_file_open(&file, path);
  if (status == KIME_OK) status = kime_file_verify(&file, flags & KIME_REFIT_PARTIAL);
  if (status == KIME_OK) status = kime_write_file(plan, &file, flags);
  kime_file_close(&file);
  return status;
}

static kime_status match_one(const kime_values *given, Source *sources) {
  if (!given->name) return kime_fail(KIME_BAD_ARGUMENT, "a weight's name is NULL");
  for (int32_t i = 0; i < WEIGHT_COUNT; i++) {
    const kime_tensor *weight = &kime_tables.description.weights[i];
    if (strcmp(weight->name, given->name)) continue;
    if (sources[i].given) return kime_fail(KIME_BAD_ARGUMENT, "the weight '%s' is given twice", weight->name);
    if (given->bytes != kime_tables.weights[i].bytes)
      return kime_fail(KIME_BAD_ARGUMENT, "the weight '%s' needs %" PRIu64 " bytes of %s, not %zu", weight->name,
                       kime_tables.weights[i].bytes, weight->dtype, given->bytes);
    if (given->bytes && !given->data) return kime_fail(KIME_BAD_ARGUMENT, "the weight '%s' is at NULL", weight->name);
    if (given->on_device && (uintptr_t)given->data % ADDRESS_ALIGNMENT)
      return kime_fail(KIME_BAD_ARGUMENT, "the weight '%s' is not aligned to %d bytes", weight->name,
                       ADDRESS_ALIGNMENT);
    sources[i].given = given;
    return KIME_OK;
  }
  return kime_fail(KIME_BAD_ARGUMENT, "%s has no weight '%s'", kime_tables.description.name, given->name);
}

static kime_status match_all(Refit *refit, const kime_values *values, size_t count) {
  for (size_t i = 0; i < count; i++) TRY(match_one(&values[i], refit->sources));
  for (int32_t i = 0; i < WEIGHT_COUNT; i++)
    if (!refit->sources[i].given && !(refit->flags & KIME_REFIT_PARTIAL))
      return kime_fail(KIME_BAD_ARGUMENT, "the weight '%s' is not given; KIME_REFIT_PARTIAL keeps its values",
                       kime_tables.description.weights[i].name);
  return KIME_OK;
}

kime_status kime_refit_weights(kime_plan *plan, const kime_values *values, size_t count, uint32_t flags, void *stream) {
  REQUIRE(plan);
  if (count) REQUIRE(values);
  TRY(check_flags(flags));
  Refit refit = {.plan = plan, .flags = flags, .stream = stream};
  if (!(refit.sources = calloc(WEIGHT_COUNT + 1, sizeof *refit.sources))) return kime_no_host_memory();
  kime_status status = match_all(&refit, values, count);
  if (status == KIME_OK && count) status = carry_out(&refit);
  free(refit.sources);
  return status;
}
