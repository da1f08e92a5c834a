"""Callers' arrays: how to see into them, make new ones and find their streams.

No library but NumPy is imported here. A caller who passes its arrays has imported it already.
"""

import ctypes
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError, KimeError
from kimectl.runtime.core.device import context_of, find_gpu
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.resources import LEGACY_STREAM, copy_to_device, copy_to_host, synchronize

Arrays = Mapping[str, Any]  # of any library, by name

# DLPack's numbers.
_CUDA, _CUDA_MANAGED = 2, 13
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
    (0, 64): DType.I64,
    (6, 8): DType.BOOL,
}


@dataclass(frozen=True)
class View:
    address: int
    shape: tuple[int, ...]
    dtype: DType | str  # a name, for a type that kimectl lacks
    strides: tuple[int, ...] | None  # in elements; None is dense
    device: int | None  # None is the host
    owner: object = None  # keeps the memory alive
    writable: bool = True  # or else it is read-only, or a copy of the caller's array

    @property
    def dense_strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        if self.strides is None or 0 in self.shape:
            return True
        axes = zip(self.shape, self.strides, self.dense_strides, strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in axes)

    @property
    def bytes(self) -> int:
        assert isinstance(self.dtype, DType)
        return math.prod(self.shape) * self.dtype.bytes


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
    consumer = None if device is None else stream or LEGACY_STREAM  # DLPack forbids 0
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


def interface_device(array: Any) -> int:
    """The CUDA array interface names no GPU, so the driver is asked. An empty array has no address."""
    address, current = array.__cuda_array_interface__["data"][0], find_gpu().ordinal
    ordinal = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cuda.cuPointerGetAttribute(ordinal, address))) if address else current


def interface_view(array: Any) -> View:
    """It waits for the stream in which the array is still being written, if one is named."""
    interface, device = array.__cuda_array_interface__, interface_device(array)
    dtype, (address, read_only) = np.dtype(interface["typestr"]), interface["data"]
    strides = interface.get("strides")
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    if strides and any(stride % dtype.itemsize for stride in strides):
        raise ValueError("its strides are not whole elements")
    if stream := interface.get("stream"):
        with context_of(find_gpu(device)):
            synchronize(stream)
    return View(
        address,
        tuple(interface["shape"]),
        (find_dtype(dtype.name) if dtype.isnative else None) or interface["typestr"],
        tuple(stride // dtype.itemsize for stride in strides) if strides else None,
        device,
        owner=array,
        writable=not read_only,
    )


class ArrayLibrary:
    """Any library with DLPack or the CUDA array interface. Its streams are unknown, so calls wait."""

    knows_streams = False

    def stream(self, device: int) -> int:
        return 0

    def orders(self, arrays: Iterable[Any]) -> bool:
        """Whether later work on all these arrays comes after what is now in this library's stream."""
        return all(self.knows_streams and library_of(array) is self for array in arrays)

    def view(self, array: Any, stream: int) -> View:
        return dlpack_view(array, stream) if hasattr(array, "__dlpack__") else interface_view(array)

    def address(self, array: Any, stream: int) -> int:
        return self.view(array, stream).address

    def working_in(self, stream: Any) -> AbstractContextManager[object]:
        """Makes `stream` current for a while, if it is one of this library's."""
        return nullcontext()

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise InputError(f"kimectl cannot make a {type(like).__name__}; pass the outputs with out=")
        namespace = like.__array_namespace__()
        return namespace.empty(shape, dtype=getattr(namespace, dtype.numpy.name), device=like.device)


class Torch(ArrayLibrary):
    knows_streams = True

    def stream(self, device: int) -> int:
        # The public current_stream() builds an object, which costs more than the rest of a call.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))

    def view(self, array: Any, stream: int) -> View:
        device = array.get_device() if array.is_cuda else None
        return View(
            array.data_ptr(), tuple(array.shape), _dtype(str(array.dtype)), array.stride(), device, array
        )

    def address(self, array: Any, stream: int) -> int:
        return int(array.data_ptr())

    def working_in(self, stream: Any) -> AbstractContextManager[object]:
        streams = sys.modules["torch"].cuda
        return streams.stream(stream) if isinstance(stream, streams.Stream) else nullcontext()

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.numpy.name))


class Cupy(ArrayLibrary):
    knows_streams = True

    def stream(self, device: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def view(self, array: Any, stream: int) -> View:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.data.ptr, array.shape, _dtype(array.dtype.name), strides, array.device.id, array)

    def working_in(self, stream: Any) -> AbstractContextManager[object]:
        streams = sys.modules["cupy"].cuda
        return stream if isinstance(stream, (streams.Stream, streams.ExternalStream)) else nullcontext()

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype.numpy)


TORCH, CUPY, OTHER = Torch(), Cupy(), ArrayLibrary()


def _dtype(name: str) -> DType | str:
    return find_dtype(name) or name


def _is(array: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(array, getattr(sys.modules[module], name))


def library_of(array: Any) -> ArrayLibrary:
    return TORCH if _is(array, "torch", "Tensor") else CUPY if _is(array, "cupy", "ndarray") else OTHER


def device_of(array: Any) -> int | None:
    """The GPU that holds `array`, or None for the host's memory and for what is no plain array."""
    if library_of(array) is TORCH:
        return int(array.get_device()) if array.is_cuda else None
    try:
        return dlpack_device(array) if hasattr(array, "__dlpack__") else interface_device(array)
    except Exception:  # each library has its own, for an array with no memory or on an unknown device
        return None


def is_immutable(array: Any) -> bool:
    """Whether the caller would not see what is written to `array`, as far as the host can tell."""
    if library_of(array) is TORCH or not hasattr(array, "__array__"):
        return False
    if _is(array, "jax", "Array"):
        return True
    if device_of(array) is not None:
        return False
    # An `__array__` that copies gives new memory each time, even if it is told not to.
    first, second = (host_array(array, "the output") for _ in range(2))
    return not first.flags.writeable or (first.size > 0 and first.ctypes.data != second.ctypes.data)


def _oddity(tensor: Any) -> str:
    """What keeps a torch tensor's values from lying where its address and strides say, if anything does."""
    if tensor.is_meta or tensor.is_nested:
        return "meta" if tensor.is_meta else "nested"
    if tensor.layout is not sys.modules["torch"].strided:
        return str(tensor.layout).removeprefix("torch.")
    return "lazily negated" if tensor.is_neg() else ""


@contextmanager
def _reading(array: Any, label: str) -> Iterator[None]:
    """Around a look at an array's memory, which it may lack: it may be sparse, traced or deleted."""
    if library_of(array) is TORCH and (kind := _oddity(array)):
        raise InputError(f"{label} is a {kind} tensor; pass a plain, dense one that holds its values")
    try:
        yield
    except KimeError:
        raise
    except Exception as error:  # each library has its own
        cause = str(error).partition("\n")[0]
        raise InputError(f"{label} is a {type(array).__name__} that cannot be read: {cause}") from None


def device_view(array: Any, leader: ArrayLibrary, stream: int, label: str) -> View:
    """`stream` is the leader's. An array of another library goes through DLPack, which orders the two."""
    with _reading(array, label):
        view = (leader if library_of(array) is leader else OTHER).view(array, stream)
    if not view.address and 0 not in view.shape:
        raise InputError(f"{label} is a {type(array).__name__} that has no memory of its own")
    return view


def host_array(array: Any, label: str) -> Array:
    """A NumPy array over the same memory."""
    if (device := device_of(array)) is not None:
        raise InputError(f"{label} is on cuda:{device}, but must be in the host's memory")
    if not hasattr(array, "__array__"):
        raise InputError(f"{label} is a {type(array).__name__}, not an array")
    with _reading(array, label):
        if library_of(array) is not TORCH:
            return np.asarray(array)
        dtype = _dtype(str(array.dtype))
        if isinstance(dtype, DType) and dtype.is_float and dtype.bytes < 4:
            # torch cannot hand bf16 or FP8 to NumPy, but it can hand their bits.
            bits = getattr(sys.modules["torch"], f"int{8 * dtype.bytes}")
            return np.asarray(array.detach().view(bits).numpy()).view(dtype.numpy)
        return np.asarray(array.detach())


def host_view(array: Array) -> View:
    dtype = _dtype(array.dtype.name) if array.dtype.isnative else f"big-endian {array.dtype.name}"
    return View(array.ctypes.data, array.shape, dtype, None, None, array)


def upload(address: int, array: Array, stream: Any) -> None:
    """Copies a C-contiguous array. Unless it is pinned, it may be changed as soon as this returns."""
    copy_to_device(address, array.ctypes.data, array.nbytes, stream)


def download(array: Array, address: int, stream: Any) -> None:
    """Fills a C-contiguous array, once all earlier work in `stream` has ended."""
    copy_to_host(array.ctypes.data, address, array.nbytes, stream)
    synchronize(stream)
