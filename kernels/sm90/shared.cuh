// Moving registers to and from shared memory, by 32-bit addresses.
#pragma once
#include "common/vector.cuh"

template <class T, int COUNT> DEVICE Vector<T, COUNT> load_shared(u32 address) {
  static_assert(COUNT * sizeof(T) == 16);
  Vector<T, COUNT> run;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(run.words[0]), "=r"(run.words[1]), "=r"(run.words[2]), "=r"(run.words[3]) : "r"(address) : "memory");
  return run;
}

template <class T, int COUNT> DEVICE void store_shared(u32 address, const Vector<T, COUNT>& run) {
  constexpr int BYTES = COUNT * sizeof(T);
  if constexpr (BYTES == 1) asm volatile("st.shared.b8 [%0], %1;" ::"r"(address), "r"(run.words[0]) : "memory");
  else if constexpr (BYTES == 2) asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "r"(run.words[0]) : "memory");
  else if constexpr (BYTES == 4) asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(run.words[0]) : "memory");
  else asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(run.words[0]), "r"(run.words[1]) : "memory");
}

// Matrices of 8 by 8 halves, in wgmma's layout: four as they stand, or two transposed.
template <bool TRANSPOSED, int COUNT> DEVICE void load_matrices(u32 row, u32 (&words)[COUNT]) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

template <bool TRANSPOSED, int COUNT> DEVICE void store_matrices(u32 row, const u32 (&words)[COUNT]) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(row), "r"(words[0]), "r"(words[1]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}
