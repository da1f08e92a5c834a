"""NumPy's .npz archives, read by mapping. Nothing in them is ever unpickled."""

import math
import mmap
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO

from numpy.lib import format as npy

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError
from kimectl.base.files import file_error
from kimectl.tensorio.mapped import LazyTensor, MappedFile, view

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, TokenError)


class Archive(Mapping[str, LazyTensor]):
    def __init__(self, path: Path, data: MappedFile) -> None:
        self._path, self._data = path, data
        with self._reading():
            self._zip = zipfile.ZipFile(data.file)
        members = [member for member in self._zip.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        self._located: dict[str, tuple[mmap.mmap, int]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> LazyTensor:
        member = self._members[name]
        with self._reading(), self._zip.open(member) as file:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read(file)
            start = file.tell()
            # NumPy saves ml_dtypes' types as untyped bytes, and bf16 is the only one of two bytes.
            dtype = DType.BF16.numpy if dtype.name == "void16" and not dtype.names else dtype
            size = start + math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and (min(shape, default=0) < 0 or size != member.file_size):
                raise ValueError(f"the shape of '{name}' does not fit its size")

        def load() -> Array:
            if dtype.hasobject:
                raise InputError(f"{self._path}: '{name}' holds pickled objects, not numbers")
            data, offset = self._locate(name)
            self._data.check()  # `take_rows` must touch the mapping of a stack in Fortran's order
            array = view(data, offset + start, shape[::-1] if fortran else shape, dtype)
            return array.T if fortran else array

        return LazyTensor(shape, find_dtype(dtype.name) or dtype.name, load)

    def _locate(self, name: str) -> tuple[mmap.mmap, int]:
        """Where the member's bytes are mapped. Reading it through once has zipfile check its CRC."""
        if name not in self._located:
            member = self._members[name]
            with self._reading(), self._zip.open(member) as file:
                if member.compress_type == zipfile.ZIP_STORED:
                    while file.read(1 << 20):
                        pass
                    lengths = struct.unpack("<HH", self._data.bytes_at(member.header_offset + 26, 4))
                    self._located[name] = self._data, member.header_offset + 30 + sum(lengths)
                else:
                    self._located[name] = self._inflate(file)
        return self._located[name]

    def _inflate(self, member: IO[bytes]) -> tuple[mmap.mmap, int]:
        try:
            spill, data = self._spill
            offset = spill.tell()
            while block := member.read(1 << 20):
                spill.write(block)
            spill.flush()
        except OSError as error:
            raise file_error(f"unpack {self._path} into", tempfile.gettempdir(), error) from None
        return data, offset

    @cached_property
    def _spill(self) -> tuple[IO[bytes], mmap.mmap]:
        """An unnamed sparse file with room for every member, since a large one need not fit in memory."""
        spill = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, spill.close)
        spill.truncate(sum(member.file_size for member in self._members.values()))
        return spill, mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise file_error("read", self._path, error) from None
        except _DAMAGE as error:
            self._data.check()
            raise InputError(f"cannot read {self._path} as an .npz archive: {error}") from None
