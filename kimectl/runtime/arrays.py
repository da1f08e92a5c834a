"""The array libraries: how to see into their arrays, make new ones and find their streams.

None is imported here. A caller who passes its arrays has imported it already.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError, KimeError
from kimectl.runtime.array_interface import interface_device, interface_view
from kimectl.runtime.dlpack import dlpack_device, dlpack_view
from kimectl.runtime.view import View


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
