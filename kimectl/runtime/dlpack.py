"""Reading any library's device array through DLPack."""

import ctypes
from typing import Any

from kimectl.dtypes import DType
from kimectl.runtime.view import View

_CUDA, _CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1  # DLPack forbids 0
# By (type code, bits).
_DTYPES = {
    (2, 64): DType.F64,
    (2, 32): DType.F32,
    (2, 16): DType.F16,
    (4, 16): DType.BF16,
    (10, 8): DType.E4M3,
    (12, 8): DType.E5M2,
    (0, 8): DType.I8,
    (1, 8): DType.U8,
    (0, 32): DType.I32,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(array: Any) -> int | None:
    """The GPU that holds `array`, or None for the host's memory and for what is no plain array."""
    if getattr(array, "is_cuda", False) is True:  # torch answers this many times sooner
        return int(array.get_device())
    try:
        kind, ordinal = array.__dlpack_device__()
    except Exception:  # each library has its own, for an array with no memory or on an unknown device
        return None
    return int(ordinal) if kind in (_CUDA, _CUDA_MANAGED) else None


def dlpack_view(array: Any, stream: int) -> View:
    """The array's library makes `stream` wait until the array is ready."""
    device = device_of(array)
    capsule = array.__dlpack__(stream=None if device is None else stream or _LEGACY_STREAM)
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else None
    dtype = _DTYPES.get((tensor.code, tensor.bits)) or str(getattr(array, "dtype", "an unknown type"))
    return View(
        tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.rank]), dtype, strides, device, capsule
    )
