/* SHA-256, as FIPS 180-4 defines it. */
#ifndef KIME_SHA256_H
#define KIME_SHA256_H

#include <stddef.h>
#include <stdint.h>

enum { SHA256_BLOCK = 64, SHA256_DIGITS = 64 };

typedef struct {
  uint32_t state[8];
  uint64_t bytes;
  unsigned char pending[SHA256_BLOCK];
} Sha256;

void kime_sha256_start(Sha256 *hash);
void kime_sha256_add(Sha256 *hash, const void *data, size_t bytes);
/* In lower-case hex, with no terminator. */
void kime_sha256_finish(Sha256 *hash, char digits[SHA256_DIGITS]);

#endif
