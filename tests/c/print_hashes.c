/* Prints the SHA-256 of the first 0, 1, 2 ... bytes of its input, added in uneven parts. Then it prints the state after
 * the whole blocks by the portable code and by this processor's. */
#include <stdio.h>

#include "sha256.c"

int main(void) {
  static unsigned char data[4096];
  const size_t size = fread(data, 1, sizeof data, stdin);
  for (size_t length = 0; length <= size; length++) {
    Sha256 hash;
    char digits[SHA256_DIGITS];
    kime_sha256_start(&hash);
    kime_sha256_add(&hash, data, length / 3);
    kime_sha256_add(&hash, data + length / 3, length - length / 3);
    kime_sha256_finish(&hash, digits);
    printf("%.64s\n", digits);
  }
  for (int portably = 0; portably < 2; portably++) {
    Sha256 hash;
    kime_sha256_start(&hash);
    (portably ? compress_portably : compress)(hash.state, data, size / SHA256_BLOCK);
    for (int i = 0; i < 8; i++) printf("%08x", hash.state[i]);
    printf("\n");
  }
  return 0;
}
