"""What the runtime knows of a caller's array."""

import math
from dataclasses import dataclass

from kimectl.base.dtypes import DType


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
