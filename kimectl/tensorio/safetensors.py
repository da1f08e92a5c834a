"""The safetensors format: a header's length in 8 bytes, the JSON header, then the tensors back to back."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, replacing
from kimectl.base.records import from_data
from kimectl.tensorio.formats import Format, identify
from kimectl.tensorio.mapped import LazyTensor, MappedFile, as_bytes, map_file, view

_METADATA = "__metadata__"
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_OTHER_TYPES = {"I16": "i2", "U16": "u2", "U32": "u4", "U64": "u8", "C64": "c8"}
_OUR_TYPES = {dtype.safetensors: dtype for dtype in DType}
# By NumPy's names, so that a file with no bf16 or FP8 does not wait for the package that has them.
_CODES = {dtype.numpy_name: code for code, dtype in _OUR_TYPES.items()}
_CODES |= {np.dtype(name).name: code for code, name in _OTHER_TYPES.items()}


def _numpy_type(code: str) -> np.dtype[Any] | None:
    if code in _OUR_TYPES:
        return _OUR_TYPES[code].numpy
    return np.dtype(_OTHER_TYPES[code]) if code in _OTHER_TYPES else None


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, str]
    tensors: Mapping[str, LazyTensor]
    end: int  # where the tensors' bytes start


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(path: StrPath, data: MappedFile) -> Header:
    """The header of a file whose every byte it accounts for."""
    try:
        return _parse(path, data)
    except InputError as error:
        data.check()
        raise InputError(f"{path} is damaged: {error}; copy or download it again") from None


def _parse(path: StrPath, data: MappedFile) -> Header:
    end = 8 + int.from_bytes(data.bytes_at(0, 8), "little")
    if end > min(len(data), _MOST_HEADER_BYTES):
        raise InputError(f"its header claims {end:,} bytes, and the file has {len(data):,}")
    try:
        fields = from_data(dict[str, Any], json.loads(data.bytes_at(8, end - 8).decode()))
    except (ValueError, RecursionError):
        raise InputError("its header is not valid JSON") from None
    metadata = from_data(dict[str, str], fields.pop(_METADATA, None) or {})
    entries = from_data(dict[str, _Entry], fields)
    covered = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, stop = entry.data_offsets
        if start != covered or stop < start or not _fills(entry, stop - start):
            raise InputError(f"the shape and offsets of the tensor '{name}' do not add up")
        covered = stop
    if end + covered != len(data):
        fault = "is truncated" if end + covered > len(data) else "has bytes past its end"
        raise InputError(f"it {fault} ({len(data):,} bytes in place of {end + covered:,})")
    return Header(metadata, {name: _stored(path, data, end, name, entries[name]) for name in entries}, end)


def _fills(entry: _Entry, size: int) -> bool:
    # NumPy refuses even an empty array whose other extents overflow.
    if len(entry.shape) > 32 or min(entry.shape, default=0) < 0 or math.prod(filter(None, entry.shape)) >> 56:
        return False
    dtype = _numpy_type(entry.dtype)
    return dtype is None or math.prod(entry.shape) * dtype.itemsize == size


def _stored(path: StrPath, data: MappedFile, base: int, name: str, entry: _Entry) -> LazyTensor:
    def refuse() -> Array:
        raise InputError(f"{path}: the tensor '{name}' is {entry.dtype}, which kimectl cannot read")

    if (dtype := _numpy_type(entry.dtype)) is None:
        return LazyTensor(entry.shape, entry.dtype, refuse)
    load = partial(view, data, base + entry.data_offsets[0], entry.shape, dtype)
    return LazyTensor(entry.shape, _OUR_TYPES.get(entry.dtype, entry.dtype), load)


def tensors_header(path: StrPath, data: MappedFile) -> Header:
    """As `read_header`, but it refuses plans and other kinds of file."""
    if (found := identify(path, data)) is not Format.SAFETENSORS:
        raise InputError(f"{path} is not a safetensors file of tensors: it is {found.value}")
    return read_header(path, data)


def open_tensors(path: StrPath) -> Mapping[str, LazyTensor]:
    return tensors_header(path, map_file(path)).tensors


def read_tensors(path: StrPath) -> Mapping[str, Array]:
    """Read-only arrays over the mapped file. A tensor that is small or starts unaligned is copied."""
    return {name: np.require(each.load(), requirements="A") for name, each in open_tensors(path).items()}


def encode_header(
    tensors: Iterable[tuple[str, tuple[int, ...], np.dtype[Any]]], metadata: Mapping[str, str]
) -> bytes:
    """All that precedes the tensors' bytes. With the widest types first, every tensor is aligned."""
    fields: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    offset = 0
    for name, shape, dtype in tensors:
        if name == _METADATA or dtype.name not in _CODES or not dtype.isnative:
            raise InputError(f"safetensors cannot hold a tensor named '{name}' of type {dtype}")
        stop = offset + math.prod(shape) * dtype.itemsize
        fields[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (offset, stop)}
        offset = stop
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if 8 + len(text) > _MOST_HEADER_BYTES:
        raise InputError(
            f"its header would take {len(text):,} bytes, and safetensors allows {_MOST_HEADER_BYTES:,}"
        )
    return len(text).to_bytes(8, "little") + text


def write_tensors(path: StrPath, tensors: Mapping[str, Array]) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    try:
        header = encode_header([(name, array.shape, array.dtype) for name, array in ordered], {})
    except InputError as error:
        raise InputError(f"cannot write {path}: {error}") from None
    with replacing(path) as file:
        file.write(header)
        for _, array in ordered:
            file.write(as_bytes(array))
