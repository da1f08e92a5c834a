// The names of the host's standard library that CUTLASS's collectives use even under NVRTC.
#pragma once

#include <cuda/std/type_traits>

namespace std {
using ::cuda::std::is_pointer_v;
using ::cuda::std::void_t;
}  // namespace std
