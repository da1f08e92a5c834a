/* Gives the reader seeded mutations of a plan file: fuzz_reader PLAN SCRATCH_FILE COUNT
 *
 * A third of them change raw bytes, and must all be refused. The others change the header, and then repair its length
 * and its checksum, so that they reach the parser. If one of those is accepted, its weights must be the original's.
 * It prints the status and the message of each refusal. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plan_file.h"
#include "sha256.h"

enum { ROOM = 1 << 18, LONGEST_EDIT = 200 };

typedef struct {
  char data[ROOM];
  size_t size;
} Bytes;

static const char *const TOKENS[] = {
    "\"", "\\", "\\\"", "\\\\", "\\u", "\\u0000", "\\ud83d", "\\ud83d\\ude00", "\\\\ud83d\\\\u", "\\udfff", "\\u00e9",
    "\\x", "{", "}", "[", "]", ",", ":", "{}", "[]", "[[[[[[[[", "\"\"", "null", " ", "-1", "0", "3", "1e9",
    "4294967296", "72057594037927935", "18446744073709551615", "99999999999999999999999", "\"__metadata__\":{},",
    "\"shape\":[3,5,1],", "\"data_offsets\":[0,0],", "\"\":{\"dtype\":\"\",\"shape\":[],\"data_offsets\":[0,0]},",
    "\"kimectl_checksum\":\"", "\"weights/w\":{\"dtype\":\"BF16\",\"shape\":[3,5],\"data_offsets\":[0,0]},",
    "\\\"sha256\\\":{},"};

static uint64_t seed = 1;

static size_t below(size_t bound) {
  seed = seed * 6364136223846793005u + 1442695040888963407u;
  return bound ? (size_t)(seed >> 33) % bound : 0;
}

static void splice(Bytes *bytes, size_t at, size_t removed, const char *inserted, size_t length) {
  if (removed > bytes->size - at) removed = bytes->size - at;
  memmove(bytes->data + at + length, bytes->data + at + removed, bytes->size - at - removed);
  memcpy(bytes->data + at, inserted, length);
  bytes->size += length - removed;
}

static void mutate(Bytes *bytes, size_t from) {
  if (bytes->size <= from) return;
  size_t at = from + below(bytes->size - from);
  if (below(2)) /* most bytes are inside strings, so go to the next joint */
    while (at < bytes->size - 1 && !memchr(",:[{", bytes->data[at - (at > 0)], 4)) at++;
  const char *token = TOKENS[below(sizeof TOKENS / sizeof *TOKENS)];
  char copy[LONGEST_EDIT];
  const size_t source = below(bytes->size - 1), length = below(LONGEST_EDIT) % (bytes->size - source);
  memcpy(copy, bytes->data + source, length);
  switch (below(8)) {
    case 0: bytes->data[at] ^= (char)(1 << below(8)); break;
    case 1: bytes->data[at] = (char)('0' + below(10)); break;
    case 2: splice(bytes, at, 1 + below(below(2) ? 4 : LONGEST_EDIT), "", 0); break;
    case 3: splice(bytes, at, 0, copy, length); break;
    case 4: splice(bytes, at, bytes->size, token, strlen(token)); break;
    default: splice(bytes, at, below(3), token, strlen(token));
  }
}

static void repair(Bytes *header) {
  static const char field[] = "\"kimectl_checksum\":\"";
  const uint64_t length = header->size - sizeof length;
  memcpy(header->data, &length, sizeof length);
  for (size_t at = 0; at + strlen(field) + SHA256_DIGITS <= header->size; at++) {
    if (memcmp(header->data + at, field, strlen(field))) continue;
    char *digits = memset(header->data + at + strlen(field), '0', SHA256_DIGITS);
    Sha256 hash;
    kime_sha256_start(&hash);
    kime_sha256_add(&hash, header->data, header->size);
    kime_sha256_finish(&hash, digits);
    return;
  }
}

static void stop(const char *message, long round) {
  fprintf(stderr, "round %ld: %s\n", round, message);
  exit(1);
}

static void read_weights(const char *path, Bytes *weights) {
  PlanFile file;
  if (kime_file_open(&file, path) != KIME_OK) stop(kime_last_error(), -1);
  weights->size = 0;
  for (int32_t i = 0; i < WEIGHT_COUNT; i++) {
    const size_t bytes = kime_tables.weights[i].bytes;
    if (kime_file_read(&file, kime_file_weight(&file, i), 0, weights->data + weights->size, bytes) != KIME_OK)
      stop(kime_last_error(), -1);
    weights->size += bytes;
  }
  kime_file_close(&file);
}

static bool are_equal(const Bytes *left, const Bytes *right) {
  return left->size == right->size && !memcmp(left->data, right->data, left->size);
}

int main(int argc, char **argv) {
  static Bytes original, changed, weights, found;
  if (argc != 4) stop("give a plan, a scratch file and a count", -1);
  const int plan = open(argv[1], O_RDONLY), scratch = open(argv[2], O_WRONLY | O_CREAT, 0600);
  const ssize_t size = read(plan, original.data, ROOM / 2);
  if (size <= 8 || size == ROOM / 2 || kime_check_file(argv[1]) != KIME_OK) stop("give a small, whole plan", -1);
  original.size = (size_t)size;
  read_weights(argv[1], &weights);
  uint64_t header_bytes;
  memcpy(&header_bytes, original.data, sizeof header_bytes);
  header_bytes += sizeof header_bytes;

  for (long round = 0; round < atol(argv[3]); round++) {
    const bool is_raw = round % 3 == 0;
    changed.size = is_raw ? original.size : header_bytes;
    memcpy(changed.data, original.data, changed.size);
    const size_t from = !is_raw ? sizeof header_bytes : below(2) ? header_bytes : 0;
    for (size_t edits = 1 + below(2) * below(4); edits; edits--) mutate(&changed, from);
    if (!is_raw) {
      repair(&changed);
      splice(&changed, changed.size, 0, original.data + header_bytes, below(8) ? original.size - header_bytes : 0);
    }
    if (pwrite(scratch, changed.data, changed.size, 0) != (ssize_t)changed.size ||
        ftruncate(scratch, (off_t)changed.size))
      stop("cannot write the scratch file", round);
    const kime_status status = kime_check_file(argv[2]);
    printf("%d %s\n", status, status == KIME_OK ? "accepted" : kime_last_error());
    if (status != KIME_OK) continue;
    if (is_raw && !are_equal(&changed, &original)) stop("a damaged file was accepted", round);
    read_weights(argv[2], &found);
    if (!are_equal(&found, &weights)) stop("other weights were accepted", round);
    size_t bytes;
    kime_read_asset(argv[2], "labels.json", found.data, ROOM, &bytes);
  }
  return 0;
}
