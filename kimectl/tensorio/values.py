"""A weight's values on the host, moved some rows at a time so that memory use stays small."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.tensors import Weight
from kimectl.tensorio.casts import convert
from kimectl.tensorio.mapped import MappedFile, Stamp, as_bytes, fetch, take_rows
from kimectl.tensorio.quantize import dequantize, error_of, quantize, squares

# Conversions and scans work on blocks that stay in the processor's cache.
_BLOCK_ELEMENTS = 1 << 18


class Values(Protocol):
    """A weight's checked values on the host, read a part at a time."""

    def rows(self, start: int, stop: int) -> Array:
        """These rows as a C-contiguous [stop - start, weight.columns] array of the weight's dtype."""


@dataclass(frozen=True)
class ArrayValues:
    """Values in an array of any strides and float type. For a small form, `weight` is the held tensor."""

    weight: Weight
    load: Callable[[], Array]  # called for each part, since dropping a mapped array releases its pages
    transposed: bool = False
    sha256: str | None = None  # where it is known already
    error: float | None = None  # what quantising lost, where that is known

    def rows(self, start: int, stop: int) -> Array:
        array, weight = self.load(), self.weight
        array = array.T if self.transposed else array
        if array.dtype == weight.dtype.numpy and array.flags.c_contiguous:
            return fetch(array.reshape(weight.rows, weight.columns)[start:stop])
        result = np.empty((stop - start, weight.columns), weight.dtype.numpy)
        if self.transposed:
            for first, last in _ranges(0, weight.columns, stop - start):
                block = np.ascontiguousarray(fetch(self.load()[first:last, start:stop]))
                result[:, first:last] = convert(block, weight.dtype).T
        else:
            for first, last in _ranges(start, stop, weight.columns):
                result[first - start : last - start] = convert(take_rows(array, first, last), weight.dtype)
        return result

    def blocks(self) -> Iterator[Array]:
        """Every element once, unconverted and in the stored orientation."""
        rows, columns = self.weight.rows, self.weight.columns
        rows, columns = (columns, rows) if self.transposed else (rows, columns)
        for start, stop in _ranges(0, rows, columns, 32 * _BLOCK_ELEMENTS):
            array = self.load()
            yield from (take_rows(array, first, last) for first, last in _ranges(start, stop, columns))


class QuantizedValues:
    """The small form of ordinary, finite values, made as it is read."""

    def __init__(self, weight: Weight, given: Values) -> None:
        self._weight, self._given = weight, given
        self._squares = np.full((weight.rows, 2), np.nan)

    def rows(self, start: int, stop: int) -> Array:
        from concurrent.futures import ThreadPoolExecutor

        weight, given = self._weight, self._given.rows(start, stop)
        result = np.empty((stop - start, weight.held.columns), np.uint8)

        def fill(block: tuple[int, int]) -> None:
            first, last = block
            result[first:last] = small = quantize(weight, given[first:last])
            if np.isnan(sums := self._squares[start + first : start + last]).any():
                sums[:] = squares(given[first:last], dequantize(weight, small))

        # NumPy releases the interpreter's lock.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(fill, _ranges(0, stop - start, weight.columns)))
        return result

    def squares(self) -> Array:
        """Each row's sums for `error_of`. They cost nothing once every row has been read."""
        for start, stop in row_chunks(self._weight):
            if np.isnan(self._squares[start:stop]).any():
                self.rows(start, stop)
        return self._squares

    @property
    def error(self) -> float:
        return error_of(self.squares())


@dataclass(frozen=True)
class StackedValues:
    """Values that come as one tensor for each index of the weight's first axis, as experts do."""

    weight: Weight
    layers: Sequence[Values]

    def rows(self, start: int, stop: int) -> Array:
        held, height = self.weight.held, self.weight.rows // len(self.layers)
        result = np.empty((stop - start, held.columns), held.dtype.numpy)
        for top in range(start - start % height, stop, height):
            first, last = max(start, top), min(stop, top + height)
            result[first - start : last - start] = self.layers[top // height].rows(first - top, last - top)
        return result

    @property
    def error(self) -> float | None:
        known = [layer.squares() for layer in self.layers if isinstance(layer, QuantizedValues)]
        return error_of(np.concatenate(known)) if len(known) == len(self.layers) else None


@dataclass(frozen=True)
class CheckpointValues:
    """Values that are read from a checkpoint when they are wanted, and so depend on its files."""

    values: Values
    files: tuple[MappedFile | Stamp, ...]

    def rows(self, start: int, stop: int) -> Array:
        return self.values.rows(start, stop)

    @property
    def error(self) -> float | None:
        return quantization_error(self.values)


def check_unchanged(values: Iterable[Values]) -> None:
    """Refuses values if any file of their checkpoint has changed. A read checks only its own file."""
    shared = {id(each.files): each.files for each in values if isinstance(each, CheckpointValues)}
    for files in shared.values():
        for file in files:
            file.check()


def quantization_error(values: object) -> float | None:
    """The norm of what quantising lost, as a share of the given values' norm, where that is known."""
    return getattr(values, "error", None)


def in_memory(weight: Weight, values: Values) -> ArrayValues:
    """A copy that needs neither the caller's arrays nor a file."""
    held = weight.held
    array = np.empty((held.rows, held.columns), held.dtype.numpy)
    for start, stop in row_chunks(weight):
        array[start:stop] = values.rows(start, stop)
    return ArrayValues(held, lambda: array, error=quantization_error(values))


def _ranges(start: int, stop: int, row_size: int, limit: int = _BLOCK_ELEMENTS) -> Iterator[tuple[int, int]]:
    step = max(1, limit // max(1, row_size))
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def row_chunks(weight: Weight, limit_bytes: int = 32 << 20) -> Iterator[tuple[int, int]]:
    """Ranges of rows that cover the weight, each of at most `limit_bytes` or else of one row."""
    return _ranges(0, weight.rows if weight.bytes else 0, weight.columns * weight.dtype.bytes, limit_bytes)


def whole(weight: Weight, values: Values) -> Array:
    """The full logical tensor, dequantised."""
    if not weight.quantization:
        return values.rows(0, weight.rows).reshape(weight.shape)
    result = np.empty((weight.rows, weight.columns), weight.dtype.numpy)
    for start, stop in row_chunks(weight, 2 << 20):
        result[start:stop] = dequantize(weight, values.rows(start, stop))
    return result.reshape(weight.shape)


def values_sha256(weight: Weight, values: Values) -> str:
    """The hash of the held tensor's bytes, in C order."""
    if isinstance(values, ArrayValues) and values.sha256:
        return values.sha256
    digest = hashlib.sha256()
    for start, stop in row_chunks(weight, 8 << 20):
        digest.update(as_bytes(values.rows(start, stop)))
    return digest.hexdigest()
