// Reading and writing an element whose type is known only at run time.
#pragma once
#include "common/any_type.cuh"

// Also with the types that no weight is converted from.
template <class Visit> DEVICE auto with_any_type(int dtype, Visit visit) {
  return dtype == 9 ? visit(i64{}) : dtype == 10 ? visit(bool{}) : with_type(dtype, visit);
}

// A bool is read as its byte, so that one that was never written shows.
DEVICE f64 read_any(const void* data, int dtype, i64 index) {
  if (dtype == 9) return static_cast<const i64*>(data)[index];
  return dtype == 10 ? static_cast<const u8*>(data)[index] : read_element(data, dtype, index);
}

DEVICE void write_element(void* data, int dtype, i64 index, f64 value) {
  with_any_type(dtype, [&](auto sample) {
    using T = decltype(sample);
#if __CUDA_ARCH__ < 890
    if constexpr (SAME<T, fp8_e4m3> || SAME<T, fp8_e5m2>) __trap();
    else
#endif
      static_cast<T*>(data)[index] = narrow<T>(value);
  });
}
