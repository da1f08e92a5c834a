"""Reading any library's device array through DLPack."""

import ctypes
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.runtime.view import View

_CUDA, _CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1  # DLPack forbids 0
_VERSION, _VERSIONED = (1, 1), b"dltensor_versioned"
_READ_ONLY, _COPIED = 1, 2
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


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_device(array: Any) -> int | None:
    kind, ordinal = array.__dlpack_device__()
    return int(ordinal) if kind in (_CUDA, _CUDA_MANAGED) else None


def dlpack_view(array: Any, stream: int) -> View:
    """The array's library makes `stream` wait until the array is ready. The view owns the capsule."""
    device = dlpack_device(array)
    consumer = None if device is None else stream or _LEGACY_STREAM
    try:
        capsule = array.__dlpack__(stream=consumer, max_version=_VERSION)
    except TypeError:  # the protocol's way to find a library from before versions
        capsule = array.__dlpack__(stream=consumer)
    if _capsule_name(capsule) == _VERSIONED:
        managed = _Versioned.from_address(_capsule_pointer(capsule, _VERSIONED))
        if managed.major != _VERSION[0]:
            raise ValueError(f"it speaks DLPack {managed.major}, and kimectl {_VERSION[0]}")
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    dtype = _DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    return View(
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.rank]),
        dtype or str(getattr(array, "dtype", "an unknown type")),
        tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        device,
        owner=capsule,
        writable=not flags & (_READ_ONLY | _COPIED),
    )
