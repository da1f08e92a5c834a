"""NumPy's .npz archives, read a whole member at a time. Nothing in them is ever unpickled."""

import math
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError
from kimectl.base.files import file_error
from kimectl.tensorio.mapped import LazyTensor, MappedFile

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, TokenError)
# A weight is read in many parts, and a quantised one from several members in turn.
_KEPT_MEMBERS = 4


class Archive(Mapping[str, LazyTensor]):
    def __init__(self, path: Path, data: MappedFile) -> None:
        self._path, self._data = path, data
        with self._reading():
            self._npz = np.load(data.file, allow_pickle=False)
        members = [member for member in self._npz.zip.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        self._recent: dict[str, Array] = {}  # the latest last
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> LazyTensor:
        member = self._members[name]
        # np.load tells a member's shape only by reading all of it.
        with self._reading(), self._npz.zip.open(member) as file:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read(file)
            # NumPy saves ml_dtypes' types as untyped bytes, and bf16 is the only one of two bytes.
            dtype = DType.BF16.numpy if dtype.name == "void16" and not dtype.names else dtype
            size = file.tell() + math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and (min(shape, default=0) < 0 or size != member.file_size):
                raise ValueError(f"the shape of '{name}' does not fit its size")

        def load() -> Array:
            if dtype.hasobject:
                raise InputError(f"{self._path}: '{name}' holds pickled objects, not numbers")
            return self._read(member.filename).view(dtype)

        return LazyTensor(shape, find_dtype(dtype.name) or dtype.name, load)

    def _read(self, filename: str) -> Array:
        with self._lock:
            if (array := self._recent.pop(filename, None)) is None:
                if len(self._recent) >= _KEPT_MEMBERS:
                    del self._recent[next(iter(self._recent))]
                with self._reading():
                    array = self._npz[filename]
                array.flags.writeable = False
            self._recent[filename] = array
        self._data.check()
        return array

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise file_error("read", self._path, error) from None
        except _DAMAGE as error:
            self._data.check()
            raise InputError(f"cannot read {self._path} as an .npz archive: {error}") from None
