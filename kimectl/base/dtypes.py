"""Element types, and their names in specs, NumPy, CUDA and safetensors."""

from __future__ import annotations

import sys
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from kimectl.base.errors import InputError, suggest

Array = npt.NDArray[Any]


class DType(Enum):
    """A member's value is its name in specs, plans and the kernels' `common/types.cuh`."""

    numpy_name: str
    safetensors: str
    bytes: int
    largest: float
    roundoff: float  # the largest relative error of one rounding to it; 0 for integers

    F64 = "f64", "float64", "F64", 8, sys.float_info.max, 2**-53
    F32 = "f32", "float32", "F32", 4, (2 - 2**-23) * 2**127, 2**-24
    F16 = "f16", "float16", "F16", 2, 65504, 2**-11
    BF16 = "bf16", "bfloat16", "BF16", 2, (2 - 2**-7) * 2**127, 2**-8
    E4M3 = "fp8_e4m3", "float8_e4m3fn", "F8_E4M3", 1, 448, 2**-4
    E5M2 = "fp8_e5m2", "float8_e5m2", "F8_E5M2", 1, 57344, 2**-3
    I8 = "i8", "int8", "I8", 1, 127, 0
    U8 = "u8", "uint8", "U8", 1, 255, 0
    I32 = "i32", "int32", "I32", 4, 2**31 - 1, 0
    I64 = "i64", "int64", "I64", 8, 2**53, 0  # lines compute in f64, which holds no more exactly
    BOOL = "bool", "bool", "BOOL", 1, 1, 0

    def __new__(cls, name: str, *facts: Any) -> DType:
        member = object.__new__(cls)
        member._value_ = name
        member.numpy_name, member.safetensors, member.bytes = facts[:3]
        member.largest, member.roundoff = map(float, facts[3:])
        return member

    def __str__(self) -> str:
        return str(self.value)

    @property
    def is_float(self) -> bool:
        return self.roundoff > 0

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bytes == 1

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # only now, since importing it takes as long as a cached compile

        scalar: type[np.generic] = getattr(ml_dtypes, self.numpy_name)
        return np.dtype(scalar)


_SPELLINGS = {
    **{dtype.numpy_name: dtype for dtype in DType},
    **{str(dtype): dtype for dtype in DType},
    "fp64": DType.F64,
    "double": DType.F64,
    "fp32": DType.F32,
    "float": DType.F32,
    "fp16": DType.F16,
    "half": DType.F16,
    "long": DType.I64,
    "e4m3": DType.E4M3,
    "e5m2": DType.E5M2,
}


def find_dtype(name: str) -> DType | None:
    """The type that a spelling such as `bf16`, `FP16` or `torch.bfloat16` means, if there is one."""
    return _SPELLINGS.get(name.lower().rpartition(".")[2])


def parse_dtype(name: str) -> DType:
    if dtype := find_dtype(name):
        return dtype
    raise InputError(f"unknown dtype '{name}'{suggest(name.lower(), map(str, DType))}")


def round_to_odd(values: Array) -> Array:
    """Float32, truncated, with the last bit set where that lost anything.

    ml_dtypes converts by way of float32. Rounding to nearest there could land on a tie of the narrow
    type, which would then go the wrong way; an odd float32 is never such a tie.
    """
    single = values.astype(np.float32)
    truncated = single.view(np.uint32) - (np.abs(single) > np.abs(values))
    return np.asarray(truncated | (single != values)).view(np.float32)
