"""Element types, and their names in specs, NumPy, CUDA and safetensors."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from kimectl.errors import InputError, suggest

Array = npt.NDArray[Any]


class DType(Enum):
    """A member's value is its name in specs, plans and the kernels' `common/types.cuh`."""

    numpy: np.dtype[Any]
    safetensors: str

    F64 = "f64", np.float64, "F64"
    F32 = "f32", np.float32, "F32"
    F16 = "f16", np.float16, "F16"
    BF16 = "bf16", ml_dtypes.bfloat16, "BF16"
    E4M3 = "fp8_e4m3", ml_dtypes.float8_e4m3fn, "F8_E4M3"
    E5M2 = "fp8_e5m2", ml_dtypes.float8_e5m2, "F8_E5M2"
    I8 = "i8", np.int8, "I8"
    U8 = "u8", np.uint8, "U8"
    I32 = "i32", np.int32, "I32"

    def __new__(cls, name: str, scalar: type = object, safetensors: str = "") -> DType:
        member = object.__new__(cls)
        member._value_, member.numpy, member.safetensors = name, np.dtype(scalar), safetensors
        return member

    def __str__(self) -> str:
        return str(self.value)

    @cached_property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.numpy.kind not in "iu"

    @cached_property
    def largest(self) -> float:
        return float((ml_dtypes.finfo if self.is_float else ml_dtypes.iinfo)(self.numpy).max)

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding to this type."""
        return float(ml_dtypes.finfo(self.numpy).eps) / 2 if self.is_float else 0.0


_SPELLINGS = {
    **{dtype.numpy.name: dtype for dtype in DType},
    **{str(dtype): dtype for dtype in DType},
    "fp64": DType.F64,
    "double": DType.F64,
    "fp32": DType.F32,
    "float": DType.F32,
    "fp16": DType.F16,
    "half": DType.F16,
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
