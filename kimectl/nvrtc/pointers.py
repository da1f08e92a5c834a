"""Checking the tensors that a kernel is given against the pointer types in its mangled symbol.

Kernels often move data as words or vectors of another type, so only what is surely a mistake is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.nvrtc.model import Function
from kimectl.nvrtc.resources import parameter_types

CUDA_TYPES = {
    DType.F64: "double",
    DType.F32: "float",
    DType.F16: "__half",
    DType.BF16: "__nv_bfloat16",
    DType.E4M3: "__nv_fp8_e4m3",
    DType.E5M2: "__nv_fp8_e5m2",
    DType.I8: "signed char",
    DType.U8: "unsigned char",
    DType.I32: "int",
    DType.I64: "long long",
    DType.BOOL: "bool",
}
_BYTES = {DType.I8, DType.U8}
# The dtypes that each pointee can stand for. Any other, such as void, char, float4 or a struct, takes all.
_MEANINGS = {
    "double": {DType.F64},
    "float": {DType.F32},
    r"__half2?(_raw)?|cutlass::half_t|c10::Half": {DType.F16},
    r"__nv_bfloat162?(_raw)?|cutlass::bfloat16_t|c10::BFloat16": {DType.BF16},
    r"__nv_fp8(x[24])?_e4m3|cutlass::float_e4m3_t": {DType.E4M3},
    r"__nv_fp8(x[24])?_e5m2|cutlass::float_e5m2_t": {DType.E5M2},
    "bool": {DType.BOOL, *_BYTES},
    "int": {DType.I32, *_BYTES},
    "long( long)?": {DType.I64},
    "(unsigned )?short": {dtype for dtype in DType if dtype.bytes <= 2},
    "unsigned int": set(DType) - {DType.I64, DType.F64},
    "unsigned long( long)?": set(DType) - {DType.I32},
}
_POINTER = re.compile(r"(.+?)((?: const| volatile)*)\*")


@dataclass(frozen=True)
class Given:
    """One argument. `dtype` is None for a tensor that is passed as bare bytes, and `name` for a number."""

    name: str | None = None
    dtype: DType | None = None
    is_written: bool = False


def check_pointers(function: Function, arguments: Sequence[Given | None]) -> None:
    """`extern "C"` and most PTX have no types. An argument that is None, such as a null, fits anything."""
    types = parameter_types(function.symbol)
    if len(types) != len(arguments):
        return
    for number, (declared, given) in enumerate(zip(types, arguments, strict=True), 1):
        if given and (fault := _fault(declared, given)):
            raise InputError(f"argument {number} of {function.name} is `{declared}`, but {fault}")


def _fault(declared: str, given: Given) -> str:
    pointer = _POINTER.fullmatch(declared)
    if given.name is None:
        return "is given a number; give it a tensor or null" if pointer else ""
    advice = f"if that is meant, pass {{raw: {given.name}}}"
    if not pointer:
        is_count = given.dtype and declared in ("long", "long long")
        return f"is given the tensor '{given.name}'; {advice}" if is_count else ""
    if given.is_written and "const" in pointer[2]:
        return f"the kernel must write '{given.name}'; check the order of the arguments"
    for pattern, dtypes in _MEANINGS.items():
        if given.dtype and re.fullmatch(pattern, pointer[1]) and given.dtype not in dtypes:
            return f"'{given.name}' is {given.dtype}; {advice}"
    return ""
