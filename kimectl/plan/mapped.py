"""Tensors that lie in mapped files."""

import mmap
import os
import stat
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimectl.dtypes import Array, DType, find_dtype
from kimectl.errors import InputError
from kimectl.files import StrPath, file_error, path_text

# A fault maps its neighbouring pages too, so releasing smaller arrays would cost time and free little.
_RELEASED_BYTES = 128 << 10


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, not yet read."""

    shape: tuple[int, ...]
    dtype: DType | str  # the file's own word, for a type that kimectl lacks
    load: Callable[[], Array]  # cheap after the first call; the pages read go back when the array is dropped
    logical: bool = False  # already as the spec declares it, whatever `transpose` says

    @staticmethod
    def of(array: Array) -> "Stored":
        native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        return Stored(array.shape, find_dtype(array.dtype.name) or array.dtype.name, lambda: native)


def map_file(path: StrPath) -> mmap.mmap:
    try:
        status = os.stat(path_text(path, "a file"))
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is {'a folder, ' * stat.S_ISDIR(status.st_mode)}not a regular file")
        if not status.st_size:
            raise InputError(f"{path} is empty")
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise file_error("read", path, error) from None


def view(data: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A read-only array over `data`. Its pages leave resident memory once it and its views are gone."""
    array: Array = np.ndarray(shape, dtype, data, offset)
    if array.nbytes >= _RELEASED_BYTES:
        before = offset % mmap.PAGESIZE
        release = weakref.finalize(
            array, data.madvise, mmap.MADV_DONTNEED, offset - before, before + array.nbytes
        )
        release.atexit = False
    return array


def as_bytes(array: Array) -> memoryview:
    """The elements in C order. NumPy itself offers no buffer over bf16 and FP8 arrays."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
