#define _POSIX_C_SOURCE 200809L
#include "plan_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "errors.h"
#include "sha256.h"

enum {
  LENGTH_BYTES = 8,
  MOST_HEADER_BYTES = 100000000, /* safetensors' own limit */
  HASHED_AT_ONCE = 256 << 10,    /* it stays in the processor's cache */
  BYTES_A_THREAD = 8 << 20,
  MOST_THREADS = 16,
  MOST_SHOWN = 200 /* bytes of a name in a message */
};

typedef struct {
  Text format, key, manifest;
} Metadata;

static int shown(Text text) { return text.length < MOST_SHOWN ? (int)text.length : MOST_SHOWN; }

static kime_status unreadable(const PlanFile *file, int error) {
  char cause[128];
  if (strerror_r(error, cause, sizeof cause)) snprintf(cause, sizeof cause, "error %d", error);
  return kime_fail(KIME_UNREADABLE_FILE, "cannot read %s: %s", file->path, cause);
}

static kime_status damaged(const PlanFile *file, const char *cause) {
  return kime_fail(KIME_DAMAGED_FILE, "%s is damaged: %s; copy or compile it again", file->path, cause);
}

static kime_status damaged_tensor(const PlanFile *file, const FileTensor *tensor, const char *cause) {
  return kime_fail(KIME_DAMAGED_FILE, "%s is damaged: the tensor '%.*s' %s; copy or compile it again", file->path,
                   shown(tensor->name), tensor->name.start, cause);
}

static kime_status not_a_plan(const PlanFile *file) {
  return kime_fail(KIME_FOREIGN_FILE, "%s is not a plan; `kimectl refit` puts a checkpoint's weights in one",
                   file->path);
}

static kime_status read_at(const PlanFile *file, uint64_t offset, void *buffer, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got = pread(file->descriptor, (char *)buffer + done, bytes - done, (off_t)(offset + done));
    if (got > 0) done += (size_t)got;
    else if (got == 0) return damaged(file, "it was cut short while it was read");
    else if (errno != EINTR) return unreadable(file, errno);
  }
  return KIME_OK;
}

kime_status kime_file_read(const PlanFile *file, const FileTensor *tensor, uint64_t offset, void *buffer,
                           size_t bytes) {
  return read_at(file, file->header_bytes + tensor->start + offset, buffer, bytes);
}

/* ---- The header ---- */

/* The place just after the first `wanted`, or NULL. */
static char *after(char *text, size_t length, const char *wanted) {
  const size_t size = strlen(wanted);
  for (size_t i = 0; i + size <= length; i++)
    if (text[i] == *wanted && !memcmp(text + i, wanted, size)) return text + i + size;
  return NULL;
}

static kime_status read_header(PlanFile *file) {
  char head[256];
  const size_t head_bytes = file->bytes < sizeof head ? file->bytes : sizeof head;
  TRY(read_at(file, 0, head, head_bytes));
  /* Either will do, so that a plan with a damaged byte here is still called a plan. */
  if (!after(head, head_bytes, "\"kimectl_format\"") && !after(head, head_bytes, "\"kimectl_checksum\""))
    return not_a_plan(file);
  uint64_t length;
  memcpy(&length, head, LENGTH_BYTES);
  if (length > file->bytes - LENGTH_BYTES || length > MOST_HEADER_BYTES)
    return damaged(file, "its header claims more bytes than it can have");
  file->header_bytes = LENGTH_BYTES + length;
  if (!(file->header = malloc(file->header_bytes))) return kime_no_host_memory();
  return read_at(file, 0, file->header, file->header_bytes);
}

static kime_status verify_header(PlanFile *file) {
  char *digits = after(file->header, file->header_bytes, "\"kimectl_checksum\":\"");
  if (!digits || file->header + file->header_bytes - digits < SHA256_DIGITS)
    return damaged(file, "its header has no checksum");
  char stated[SHA256_DIGITS], found[SHA256_DIGITS];
  memcpy(stated, digits, SHA256_DIGITS);
  memset(digits, '0', SHA256_DIGITS);
  Sha256 hash;
  kime_sha256_start(&hash);
  kime_sha256_add(&hash, file->header, file->header_bytes);
  kime_sha256_finish(&hash, found);
  return memcmp(stated, found, SHA256_DIGITS) ? damaged(file, "its header fails its checksum") : KIME_OK;
}

static void parse_metadata(Json *json, Metadata *metadata) {
  kime_json_open(json, '{');
  for (Text name; kime_json_member(json, &name);) {
    const Text value = kime_json_string(json);
    if (kime_text_is(name, "kimectl_format")) metadata->format = value;
    else if (kime_text_is(name, "kimectl_key")) metadata->key = value;
    else if (kime_text_is(name, "manifest")) metadata->manifest = value;
  }
}

/* Whether it has every field. */
static bool parse_tensor(Json *json, FileTensor *tensor) {
  int offsets = 0;
  kime_json_open(json, '{');
  for (Text name; kime_json_member(json, &name);) {
    if (kime_text_is(name, "dtype")) {
      tensor->dtype = kime_json_string(json);
    } else if (kime_text_is(name, "shape")) {
      tensor->shape = kime_json_skip(json);
    } else if (kime_text_is(name, "data_offsets")) {
      for (kime_json_open(json, '['); kime_json_element(json); offsets++)
        *(offsets ? &tensor->stop : &tensor->start) = kime_json_count(json);
    } else {
      kime_json_skip(json);
    }
  }
  return tensor->dtype.start && tensor->shape.start && offsets == 2 && tensor->start <= tensor->stop;
}

static kime_status parse_header(PlanFile *file, Metadata *metadata) {
  Json json = kime_json_over((Text){file->header + LENGTH_BYTES, file->header_bytes - LENGTH_BYTES});
  size_t capacity = 64;
  if (!(file->tensors = malloc(capacity * sizeof *file->tensors))) return kime_no_host_memory();
  kime_json_open(&json, '{');
  for (Text name; kime_json_member(&json, &name);) {
    if (kime_text_is(name, "__metadata__")) {
      parse_metadata(&json, metadata);
      continue;
    }
    FileTensor tensor = {.name = name};
    if (!parse_tensor(&json, &tensor)) return damaged_tensor(file, &tensor, "lacks a type, a shape or its offsets");
    if (file->tensor_count == capacity) {
      FileTensor *larger = realloc(file->tensors, (capacity *= 2) * sizeof *larger);
      if (!larger) return kime_no_host_memory();
      file->tensors = larger;
    }
    file->tensors[file->tensor_count++] = tensor;
  }
  return kime_json_ended(&json) ? KIME_OK : damaged(file, "its header is not valid JSON");
}

static kime_status check_format(const PlanFile *file, Text format) {
  if (!format.start) return damaged(file, "its format is not stated");
  Json json = kime_json_over(format);
  const uint64_t version = kime_json_count(&json);
  if (!kime_json_ended(&json) || !version) return damaged(file, "its format is not stated");
  if (version > (uint64_t)kime_tables.newest_format)
    return kime_fail(KIME_FOREIGN_FILE, "%s has plan format %" PRIu64 ", and this code reads up to %d; export it again",
                     file->path, version, kime_tables.newest_format);
  return KIME_OK;
}

static int compare(uint64_t left, uint64_t right) { return (left > right) - (left < right); }

static int by_offsets(const void *first, const void *second) {
  const FileTensor *left = first, *right = second;
  return left->start != right->start ? compare(left->start, right->start) : compare(left->stop, right->stop);
}

static int by_name(const void *first, const void *second) {
  const Text left = ((const FileTensor *)first)->name, right = ((const FileTensor *)second)->name;
  return left.length != right.length ? compare(left.length, right.length)
                                     : memcmp(left.start, right.start, left.length);
}

/* Every byte after the header must belong to exactly one tensor. */
static kime_status index_tensors(PlanFile *file) {
  qsort(file->tensors, file->tensor_count, sizeof *file->tensors, by_offsets);
  uint64_t covered = 0;
  for (size_t i = 0; i < file->tensor_count; i++) {
    if (file->tensors[i].start != covered) return damaged_tensor(file, &file->tensors[i], "does not follow the last");
    covered = file->tensors[i].stop;
  }
  if (file->header_bytes + covered != file->bytes)
    return damaged(file, file->header_bytes + covered > file->bytes ? "it is truncated" : "it has bytes past its end");
  qsort(file->tensors, file->tensor_count, sizeof *file->tensors, by_name);
  for (size_t i = 1; i < file->tensor_count; i++)
    if (!by_name(&file->tensors[i - 1], &file->tensors[i]))
      return damaged_tensor(file, &file->tensors[i], "comes twice");
  return KIME_OK;
}

static FileTensor *look_up(const PlanFile *file, const char *name, size_t length) {
  const FileTensor wanted = {.name = {(char *)name, length}};
  return bsearch(&wanted, file->tensors, file->tensor_count, sizeof wanted, by_name);
}

const FileTensor *kime_file_weight(const PlanFile *file, int32_t weight) {
  const char *name = kime_tables.weights[weight].tensor;
  return look_up(file, name, strlen(name));
}

/* Of the manifest, only the tensors' hashes are read. */
static kime_status parse_hashes(PlanFile *file, Text manifest) {
  if (!manifest.start) return damaged(file, "it has no manifest");
  Json json = kime_json_over(manifest);
  kime_json_open(&json, '{');
  for (Text field; kime_json_member(&json, &field);) {
    if (!kime_text_is(field, "sha256")) {
      kime_json_skip(&json);
      continue;
    }
    kime_json_open(&json, '{');
    for (Text name; kime_json_member(&json, &name);) {
      const Text digits = kime_json_string(&json);
      FileTensor *tensor = look_up(file, name.start, name.length);
      if (tensor) tensor->sha256 = digits;
    }
  }
  if (!kime_json_ended(&json)) return damaged(file, "its manifest is not valid JSON");
  for (size_t i = 0; i < file->tensor_count; i++)
    if (file->tensors[i].sha256.length != SHA256_DIGITS)
      return damaged_tensor(file, &file->tensors[i], "has no checksum");
  return KIME_OK;
}

/* ---- Whose it is ---- */

static size_t count_named(const PlanFile *file, const char *start, const char *end) {
  const size_t before = strlen(start), behind = strlen(end);
  size_t count = 0;
  for (size_t i = 0; i < file->tensor_count; i++) {
    const Text name = file->tensors[i].name;
    count += name.length >= before + behind && !memcmp(name.start, start, before) &&
             !memcmp(name.start + name.length - behind, end, behind);
  }
  return count;
}

static bool has_our_cubins(const PlanFile *file) {
  for (int32_t i = 0; i < kime_tables.cubin_count; i++) {
    const StoredCubin *ours = &kime_tables.cubins[i];
    const FileTensor *tensor = look_up(file, ours->tensor, strlen(ours->tensor));
    if (!tensor || !kime_text_is(tensor->sha256, ours->sha256)) return false;
  }
  return count_named(file, "kernels/", "/cubin") == (size_t)kime_tables.cubin_count;
}

static bool fits(const FileTensor *tensor, int32_t weight) {
  const kime_tensor *described = &kime_tables.description.weights[weight];
  const StoredWeight *stored = &kime_tables.weights[weight];
  Json json = kime_json_over(tensor->shape);
  int32_t axis = 0;
  for (kime_json_open(&json, '['); kime_json_element(&json); axis++)
    if (axis == described->rank || kime_json_count(&json) != (uint64_t)described->shape[axis]) return false;
  return kime_json_ended(&json) && axis == described->rank && kime_text_is(tensor->dtype, stored->dtype) &&
         tensor->stop - tensor->start == stored->bytes;
}

static bool has_only_our_weights(const PlanFile *file) {
  size_t fitting = 0;
  for (int32_t i = 0; i < WEIGHT_COUNT; i++) {
    const FileTensor *tensor = kime_file_weight(file, i);
    fitting += tensor && fits(tensor, i);
  }
  return fitting == count_named(file, "weights/", "");
}

/* A file from before plans stated their key is known by its kernels and its weights. */
static kime_status check_identity(const PlanFile *file, Text key) {
  const kime_description *ours = &kime_tables.description;
  if (key.start && !kime_text_is(key, ours->key))
    return kime_fail(KIME_FOREIGN_FILE, "%s is another plan: its key is %.*s, and %s was exported with %s", file->path,
                     shown(key), key.start, ours->name, ours->key);
  if (has_our_cubins(file) && has_only_our_weights(file)) return KIME_OK;
  if (key.start) return damaged(file, "its kernels or weights are not those of its key");
  return kime_fail(KIME_FOREIGN_FILE, "%s is another plan: its kernels or weights are not those of %s", file->path,
                   ours->name);
}

kime_status kime_file_open(PlanFile *file, const char *path) {
  /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
  *file = (PlanFile){.path = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  if (file->descriptor < 0 || fstat(file->descriptor, &status)) return unreadable(file, errno);
  if (!S_ISREG(status.st_mode))
    return kime_fail(KIME_UNREADABLE_FILE, "cannot read %s: it is not a regular file", path);
  file->bytes = (uint64_t)status.st_size;
  file->modified = status.st_mtim;
  Metadata metadata = {0};
  TRY(read_header(file));
  TRY(verify_header(file));
  TRY(parse_header(file, &metadata));
  TRY(check_format(file, metadata.format));
  TRY(index_tensors(file));
  TRY(parse_hashes(file, metadata.manifest));
  return check_identity(file, metadata.key);
}

void kime_file_close(PlanFile *file) {
  if (file->descriptor >= 0) close(file->descriptor);
  free(file->header);
  free(file->tensors);
}

/* ---- The tensors' bytes ---- */

static kime_status check_hash(const PlanFile *file, const FileTensor *tensor, Sha256 *hash) {
  char found[SHA256_DIGITS];
  kime_sha256_finish(hash, found);
  return memcmp(found, tensor->sha256.start, SHA256_DIGITS) ? damaged_tensor(file, tensor, "fails its checksum")
                                                            : KIME_OK;
}

static kime_status verify_tensor(const PlanFile *file, const FileTensor *tensor, char *buffer) {
  const uint64_t bytes = tensor->stop - tensor->start;
  Sha256 hash;
  kime_sha256_start(&hash);
  for (uint64_t done = 0; done < bytes; done += HASHED_AT_ONCE) {
    const size_t part = bytes - done < HASHED_AT_ONCE ? bytes - done : HASHED_AT_ONCE;
    TRY(kime_file_read(file, tensor, done, buffer, part));
    kime_sha256_add(&hash, buffer, part);
  }
  return check_hash(file, tensor, &hash);
}

typedef struct {
  const PlanFile *file;
  atomic_size_t next;
  atomic_int status;
  char message[1024]; /* of the first failure, which may be another thread's */
} Verification;

static void *verify_remaining(void *shared) {
  Verification *work = shared;
  char *buffer = malloc(HASHED_AT_ONCE);
  kime_status status = buffer ? KIME_OK : kime_no_host_memory();
  while (status == KIME_OK && atomic_load(&work->status) == KIME_OK) {
    const size_t index = atomic_fetch_add(&work->next, 1);
    if (index >= work->file->tensor_count) break;
    status = verify_tensor(work->file, &work->file->tensors[index], buffer);
  }
  int none = KIME_OK;
  if (status != KIME_OK && atomic_compare_exchange_strong(&work->status, &none, (int)status))
    snprintf(work->message, sizeof work->message, "%s", kime_last_error());
  free(buffer);
  return NULL;
}

static kime_status verify_tensors(const PlanFile *file) {
  Verification work = {.file = file};
  pthread_t helpers[MOST_THREADS - 1];
  const long cores = sysconf(_SC_NPROCESSORS_ONLN);
  long started = 0;
  while (started < MOST_THREADS - 1 && started < cores - 1 && (uint64_t)started < file->bytes / BYTES_A_THREAD &&
         !pthread_create(&helpers[started], NULL, verify_remaining, &work))
    started++;
  verify_remaining(&work);
  while (started) pthread_join(helpers[--started], NULL);
  const kime_status status = (kime_status)atomic_load(&work.status);
  return status == KIME_OK ? KIME_OK : kime_fail(status, "%s", work.message);
}

kime_status kime_file_unchanged(const PlanFile *file) {
  struct stat now;
  if (fstat(file->descriptor, &now)) return unreadable(file, errno);
  if ((uint64_t)now.st_size == file->bytes && now.st_mtim.tv_sec == file->modified.tv_sec &&
      now.st_mtim.tv_nsec == file->modified.tv_nsec)
    return KIME_OK;
  return kime_fail(KIME_DAMAGED_FILE, "%s changed while it was read; replace a plan by renaming over it", file->path);
}

kime_status kime_file_verify(const PlanFile *file, bool partial) {
  TRY(verify_tensors(file));
  const bool has_none = !count_named(file, "weights/", "");
  for (int32_t i = 0; i < WEIGHT_COUNT; i++)
    if ((has_none || !partial) && !kime_file_weight(file, i))
      return kime_fail(KIME_NO_WEIGHTS, "%s is stripped: it has no values for '%s'; add them with `kimectl refit`",
                       file->path, kime_tables.description.weights[i].name);
  return kime_file_unchanged(file);
}

kime_status kime_check_file(const char *path) {
  REQUIRE(path);
  PlanFile file;
  kime_status status = kime_file_open(&file, path);
  if (status == KIME_OK) status = kime_file_verify(&file, false);
  kime_file_close(&file);
  return status;
}

static kime_status copy_asset(const PlanFile *file, const char *name, void *buffer, size_t capacity, size_t *bytes) {
  static const char folder[] = "assets/";
  const size_t skipped = sizeof folder - 1;
  for (size_t i = 0; i < file->tensor_count; i++) {
    const FileTensor *tensor = &file->tensors[i];
    if (tensor->name.length < skipped || memcmp(tensor->name.start, folder, skipped) ||
        !kime_text_is((Text){tensor->name.start + skipped, tensor->name.length - skipped}, name))
      continue;
    *bytes = tensor->stop - tensor->start;
    if (!buffer) return KIME_OK;
    if (capacity < *bytes)
      return kime_fail(KIME_BAD_ARGUMENT, "the asset '%s' has %zu bytes, and the buffer %zu", name, *bytes, capacity);
    TRY(kime_file_read(file, tensor, 0, buffer, *bytes));
    Sha256 hash;
    kime_sha256_start(&hash);
    kime_sha256_add(&hash, buffer, *bytes);
    return check_hash(file, tensor, &hash);
  }
  return kime_fail(KIME_BAD_ARGUMENT, "%s has no asset '%s'; `kimectl inspect --json` lists them", file->path, name);
}

kime_status kime_read_asset(const char *path, const char *name, void *buffer, size_t capacity, size_t *bytes) {
  REQUIRE(path);
  REQUIRE(name);
  REQUIRE(bytes);
  PlanFile file;
  kime_status status = kime_file_open(&file, path);
  if (status == KIME_OK) status = copy_asset(&file, name, buffer, capacity, bytes);
  kime_file_close(&file);
  return status;
}
