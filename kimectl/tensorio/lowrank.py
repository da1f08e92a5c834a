"""A weight's values with a low-rank product added, computed some rows at a time and rounded once."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import ceil_div
from kimectl.base.tensors import Weight
from kimectl.tensorio.casts import convert
from kimectl.tensorio.values import Values

# Sums are made in blocks that stay in the processor's cache, from larger reads of the base.
_BLOCK_ELEMENTS = 1 << 17
_READ_ELEMENTS = 1 << 21
# OpenBLAS shares a larger product among threads of its own, which spin, and is then 10 times slower.
_PRODUCT_TERMS = 1 << 18


@dataclass(frozen=True)
class LowRankValues:
    """`base + left @ right`, in f64. The product has a row for each index of the weight's first axis."""

    weight: Weight  # not quantised
    base: Values  # in their stored type
    factors: Callable[[], tuple[Array, Array]]  # called for each part, so that no weight holds its own
    lengths: Array | None = None  # a column or a row: each row or column of the sum is scaled to its length

    def rows(self, start: int, stop: int) -> Array:
        from concurrent.futures import ThreadPoolExecutor

        (left, right), gains = self.factors(), self._gains
        per = self.weight.rows // len(left)
        first, last = start // per, ceil_div(stop, per)
        result = np.empty((last - first, right.shape[1]), self.weight.dtype.numpy)

        def fill(part: slice) -> None:
            for block, exact in self._sums(left, right, part, gains):
                result[block.start - first : block.stop - first] = convert(exact, self.weight.dtype)

        # NumPy releases the interpreter's lock.
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(fill, _slices(slice(first, last), _READ_ELEMENTS // right.shape[1])))
        return result.reshape(-1, self.weight.columns)[start - first * per : stop - first * per]

    def blocks(self) -> Iterator[Array]:
        """Every element once, not rounded."""
        left, right = self.factors()
        return (exact for _, exact in self._sums(left, right, slice(0, len(left)), self._gains))

    def bound(self, base: float) -> float:
        """No element is larger, if none of the base's is larger than `base`."""
        left, right = self.factors()
        with np.errstate(all="ignore"):
            product = np.linalg.norm(left, axis=1).max() * np.linalg.norm(right, axis=0).max()
            return float((base + product) * (1 if self._gains is None else np.abs(self._gains).max()))

    def _sums(
        self, left: Array, right: Array, rows: slice, gains: Array | None
    ) -> Iterator[tuple[slice, Array]]:
        per, columns = self.weight.rows // len(left), right.shape[1]
        for part in _slices(rows, _READ_ELEMENTS // columns):
            base = self.base.rows(part.start * per, part.stop * per).reshape(-1, columns)
            for block in _slices(part, _BLOCK_ELEMENTS // columns):
                exact = np.empty((block.stop - block.start, columns))
                with np.errstate(all="ignore"):
                    for tile in _slices(slice(0, columns), _PRODUCT_TERMS // left[block].size):
                        np.matmul(left[block], right[:, tile], out=exact[:, tile])
                    exact += base[block.start - part.start : block.stop - part.start].astype(np.float64)
                    if gains is not None:
                        exact *= gains[block] if len(gains) > 1 else gains
                yield block, exact

    @cached_property
    def _gains(self) -> Array | None:
        if self.lengths is None:
            return None
        (left, right), squares = self.factors(), np.zeros(self.lengths.shape)
        with np.errstate(all="ignore"):
            for block, exact in self._sums(left, right, slice(0, len(left)), None):
                if len(squares) == squares.size == len(left):
                    squares[block, 0] = np.einsum("ij,ij->i", exact, exact)
                else:
                    squares += np.einsum("ij,ij->j", exact, exact)
            return np.asarray(self.lengths / np.sqrt(squares))


def _slices(rows: slice, step: int) -> list[slice]:
    starts = range(rows.start, rows.stop, max(1, step))
    return [slice(first, min(first + starts.step, rows.stop)) for first in starts]
