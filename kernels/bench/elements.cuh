// Writing an element whose type is known only at run time.
#pragma once
#include "common/any_type.cuh"

DEVICE void write_element(void* data, int dtype, i64 index, f64 value) {
  with_type(dtype, [&](auto sample) {
    using T = decltype(sample);
#if __CUDA_ARCH__ < 890
    if constexpr (SAME<T, fp8_e4m3> || SAME<T, fp8_e5m2>) __trap();
    else
#endif
      static_cast<T*>(data)[index] = narrow<T>(value);
  });
}
