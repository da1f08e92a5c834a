// Elements whose type is known only at run time, by its code in kimectl/plan/wire.py.
#pragma once
#include "common/types.cuh"

// What a launch does with a weight's rows.
enum Mode { PACK, CHECK, UNPACK };

// Calls `visit` with a value of the type.
template <class Visit> DEVICE auto with_type(int dtype, Visit visit) {
  switch (dtype) {
    case 0: return visit(f64{});
    case 1: return visit(f32{});
    case 2: return visit(f16{});
    case 3: return visit(bf16{});
    case 4: return visit(fp8_e4m3{});
    case 5: return visit(fp8_e5m2{});
    case 6: return visit(i8{});
    case 7: return visit(u8{});
    default: return visit(i32{});
  }
}

DEVICE f64 read_element(const void* data, int dtype, i64 index) {
  return with_type(dtype, [&](auto sample) { return f64(widen(static_cast<const decltype(sample)*>(data)[index])); });
}
