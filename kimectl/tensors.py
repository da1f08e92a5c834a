"""The declared tensors that specs and plans share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kimectl.dtypes import DType
from kimectl.sizes import Shape, resolve


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: DType

    def bytes(self, dims: Mapping[str, int]) -> int:
        return math.prod(resolve(self.shape, dims)) * self.dtype.bytes


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    source: str  # its name in a checkpoint
    transpose: bool = False  # checkpoints hold it with its two axes swapped

    @property
    def rows(self) -> int:
        """Weights are moved as matrices, some rows at a time: all axes but the last count as rows."""
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[-1:])

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes
