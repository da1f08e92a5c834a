"""Tensors that lie in mapped files, which another process may rewrite at any time."""

import mmap
import os
import stat
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, file_error, path_text

# A fault maps its neighbouring pages too, so releasing smaller arrays would cost time and free little.
_RELEASED_BYTES = 128 << 10


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a file, not yet read."""

    shape: tuple[int, ...]
    dtype: DType | str  # the file's own word, for a type that kimectl lacks
    load: Callable[[], Array]  # cheap after the first call; pass the wanted part of it to `fetch`
    logical: bool = False  # already as the spec declares it, whatever `transpose` says

    @staticmethod
    def of(array: Array) -> "LazyTensor":
        native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        return LazyTensor(array.shape, find_dtype(array.dtype.name) or array.dtype.name, lambda: native)


@dataclass(frozen=True)
class Stamp:
    """What a path led to at some time."""

    path: str
    status: os.stat_result

    def check(self) -> None:
        """Refuses another file under this path, and a rewritten one. A deleted one mixes nothing."""
        now = _status(self.path)
        if now and (not os.path.samestat(now, self.status) or _rewritten(self.status, now)):
            raise self.error()

    def error(self) -> InputError:
        return InputError(
            f"{self.path} changed while it was in use; once its writer has finished, read it again"
        )


def stamp(path: StrPath) -> Stamp | None:
    status = _status(path)
    return Stamp(os.path.abspath(path), status) if status else None


def _status(path: StrPath) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _rewritten(before: os.stat_result, now: os.stat_result, renamed: bool = False) -> bool:
    if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
        return True
    # `cp -p` and `rsync -t` put the time of writing back. The time of change then tells, unless a
    # new name, link, mode or owner explains it.
    facts = ("st_nlink", "st_mode", "st_uid", "st_gid")
    explained = renamed or any(getattr(before, fact) != getattr(now, fact) for fact in facts)
    return before.st_ctime_ns != now.st_ctime_ns and not explained


class MappedFile(mmap.mmap):
    """NumPy indexes the mapping, and `fetch` reads the file itself.

    Touching a page that a writer has cut off would end the process with SIGBUS.
    """

    file: BinaryIO
    opened: Stamp
    address: int

    def check(self) -> None:
        """Refuses a file that was written to. One that was renamed over or deleted is still whole."""
        now = os.fstat(self.file.fileno())
        if not _rewritten(self.opened.status, now):
            return
        named = _status(self.opened.path)
        if _rewritten(self.opened.status, now, renamed=not (named and os.path.samestat(named, now))):
            raise self.opened.error()

    def bytes_at(self, offset: int, count: int) -> bytes:
        """Fewer, where the mapping ends sooner."""
        target = bytearray(max(0, min(count, len(self) - offset)))
        self.read_into(memoryview(target), offset)
        return bytes(target)

    def read_into(self, target: memoryview, offset: int) -> None:
        while target:
            try:
                count = os.preadv(self.file.fileno(), [target], offset)
            except OSError as error:
                raise file_error("read", self.opened.path, error) from None
            if not count:
                raise self.opened.error()
            target, offset = target[count:], offset + count


def map_file(path: StrPath) -> MappedFile:
    try:
        status = os.stat(path_text(path, "a file"))
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a folder, not a regular file")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file")
        file = open(path, "rb")  # noqa: SIM115
        try:
            status = os.fstat(file.fileno())
            data = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
        except BaseException:
            file.close()
            raise
    except ValueError:  # mmap's word for it
        raise InputError(f"{path} is empty") from None
    except OSError as error:
        raise file_error("read", path, error) from None
    weakref.finalize(data, file.close)
    data.file, data.opened = file, Stamp(os.path.abspath(path), status)
    data.address = np.frombuffer(data, np.uint8).ctypes.data
    return data


def view(data: mmap.mmap, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A read-only array of `data`. Pages touched leave resident memory once it and its views are gone."""
    array: Array = np.ndarray(shape, dtype, data, offset)
    if array.nbytes < _RELEASED_BYTES:
        return fetch(array)
    before = offset % mmap.PAGESIZE
    release = weakref.finalize(
        array, data.madvise, mmap.MADV_DONTNEED, offset - before, before + array.nbytes
    )
    release.atexit = False
    return array


def fetch(array: Array) -> Array:
    """A copy of a part of a mapped file, as the file was when it was opened. Other arrays pass through."""
    if not (data := _file_of(array)) or not array.size:
        return array
    result = _copy(array, data)
    data.check()
    return result


def _file_of(array: object) -> MappedFile | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, MappedFile) else None


def _copy(array: Array, data: MappedFile) -> Array:
    if not array.flags.c_contiguous and array.strides[0] < array.strides[-1]:
        return _copy(array.T, data).T
    offset = array.ctypes.data - data.address
    result = np.empty(array.shape, array.dtype)
    target = as_bytes(result)
    if array.flags.c_contiguous:
        data.read_into(target, offset)
    elif array[:1].flags.c_contiguous:
        size = result.strides[0]
        for index in range(len(array)):
            data.read_into(target[index * size : (index + 1) * size], offset + index * array.strides[0])
    else:
        for index, part in enumerate(array):
            result[index] = _copy(part, data)
    return result


def take_rows(array: Array, start: int, stop: int) -> Array:
    """These rows, in memory, where all axes but the last count as rows."""
    if array.ndim <= 2:
        return fetch(np.atleast_2d(array)[start:stop])
    if array.flags.c_contiguous:
        return fetch(array.reshape(-1, array.shape[-1])[start:stop])
    # Reshaping would copy the whole array, and `fetch` would read each element apart.
    rows: Array = array[np.unravel_index(np.arange(start, stop), array.shape[:-1])]
    if data := _file_of(array):
        data.check()
    return rows


def as_bytes(array: Array) -> memoryview:
    """The elements in C order. NumPy itself offers no buffer over bf16 and FP8 arrays."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
