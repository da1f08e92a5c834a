#include "sha256.h"

#include <stdbool.h>
#include <string.h>

/* The fractions of the cube roots of the first 64 primes. */
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void compress_portably(uint32_t state[8], const unsigned char *data, size_t blocks) {
  for (; blocks; blocks--, data += SHA256_BLOCK) {
    uint32_t words[64];
    for (int i = 0; i < 16; i++) {
      memcpy(&words[i], data + 4 * i, 4);
      words[i] = __builtin_bswap32(words[i]);
    }
    for (int i = 16; i < 64; i++) {
      const uint32_t early = words[i - 15], late = words[i - 2];
      words[i] = words[i - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + words[i - 7] +
                 (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
    }
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
    for (int i = 0; i < 64; i++) {
      const uint32_t chosen = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
      const uint32_t first =
          h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + chosen + ROUND_CONSTANTS[i] + words[i];
      const uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
      h = g, g = f, f = e, e = d + first;
      d = c, c = b, b = a, a = first + second;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d;
    state[4] += e, state[5] += f, state[6] += g, state[7] += h;
  }
}

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <stdatomic.h>

/* The answer is kept, since a virtual machine takes microseconds over `cpuid`. */
static bool has_sha_instructions(void) {
  static atomic_int known; /* 1 for no, and 2 for yes */
  if (!atomic_load(&known)) {
    unsigned a, b, c, d;
    atomic_store(&known, __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA) ? 2 : 1);
  }
  return atomic_load(&known) == 2;
}

/* The instructions hold the state as (a, b, e, f) and (c, d, g, h), and each does two rounds. */
__attribute__((target("sha,ssse3"))) static void compress_natively(uint32_t state[8], const unsigned char *data,
                                                                   size_t blocks) {
  const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  __m128i abef = _mm_set_epi32((int)state[0], (int)state[1], (int)state[4], (int)state[5]);
  __m128i cdgh = _mm_set_epi32((int)state[2], (int)state[3], (int)state[6], (int)state[7]);
  for (; blocks; blocks--, data += SHA256_BLOCK) {
    const __m128i abef_before = abef, cdgh_before = cdgh;
    __m128i words[4]; /* the last sixteen */
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
      if (i < 4) {
        words[i] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(data + 16 * i)), big_endian);
      } else {
        const __m128i early = _mm_sha256msg1_epu32(words[i % 4], words[(i + 1) % 4]);
        const __m128i seven_back = _mm_alignr_epi8(words[(i + 3) % 4], words[(i + 2) % 4], 4);
        words[i % 4] = _mm_sha256msg2_epu32(_mm_add_epi32(early, seven_back), words[(i + 3) % 4]);
      }
      const __m128i sums = _mm_add_epi32(words[i % 4], _mm_loadu_si128((const __m128i *)(ROUND_CONSTANTS + 4 * i)));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sums);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_unpackhi_epi64(sums, sums));
    }
    abef = _mm_add_epi32(abef, abef_before);
    cdgh = _mm_add_epi32(cdgh, cdgh_before);
  }
  uint32_t low[4], high[4];
  memcpy(low, &abef, sizeof low);
  memcpy(high, &cdgh, sizeof high);
  const uint32_t ordered[8] = {low[3], low[2], high[3], high[2], low[1], low[0], high[1], high[0]};
  memcpy(state, ordered, sizeof ordered);
}
#endif

static void compress(uint32_t state[8], const unsigned char *data, size_t blocks) {
#ifdef __x86_64__
  if (has_sha_instructions()) {
    compress_natively(state, data, blocks);
    return;
  }
#endif
  compress_portably(state, data, blocks);
}

void kime_sha256_start(Sha256 *hash) {
  *hash = (Sha256){
      .state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
}

void kime_sha256_add(Sha256 *hash, const void *data, size_t bytes) {
  const unsigned char *next = data;
  while (bytes) {
    const size_t held = hash->bytes % SHA256_BLOCK;
    size_t taken = bytes - bytes % SHA256_BLOCK;
    if (!held && taken) {
      compress(hash->state, next, taken / SHA256_BLOCK);
    } else {
      taken = bytes < SHA256_BLOCK - held ? bytes : SHA256_BLOCK - held;
      memcpy(hash->pending + held, next, taken);
      if (held + taken == SHA256_BLOCK) compress(hash->state, hash->pending, 1);
    }
    hash->bytes += taken, next += taken, bytes -= taken;
  }
}

void kime_sha256_finish(Sha256 *hash, char digits[SHA256_DIGITS]) {
  static const unsigned char padding[SHA256_BLOCK] = {0x80};
  const uint64_t bits = __builtin_bswap64(8 * hash->bytes);
  kime_sha256_add(hash, padding, SHA256_BLOCK - (hash->bytes + sizeof bits) % SHA256_BLOCK);
  kime_sha256_add(hash, &bits, sizeof bits);
  for (int i = 0; i < SHA256_DIGITS; i++) digits[i] = "0123456789abcdef"[hash->state[i / 8] >> (28 - 4 * (i % 8)) & 15];
}
