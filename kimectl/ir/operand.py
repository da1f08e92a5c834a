"""How a value lies in device memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, Size, canonical, combine, divisor, fixed, product, round_up
from kimectl.base.tensors import LOSSLESS, Quantization
from kimectl.ir.blocks import Blocks, LosslessBlocks

# TMA needs rows that start on multiples of this many bytes, and no access is wider.
ACCESS_BYTES = 16
# Packed layouts keep this many bytes of a row together: one row of a stage.
TILE_BYTES = 128
# The same two in 16-bit elements.
ALIGNMENT, TILE_COLUMNS = ACCESS_BYTES // 2, TILE_BYTES // 2

# Lock files hash the words of both types, so none may be respelt.
Role = Literal[
    "input",
    "weight",
    "fold",  # made of weights alone, at load and at each refit
    "state",  # lasts from call to call
    "line",  # has a name in the spec
    "scratch",  # lies inside a line
]
Layout = Literal[
    "dense",  # rows are all its axes but the last
    "padded",  # the same, with room after each row
    "strips",  # the same, with rows that overlap: `strides` has each outer axis's, in elements
    "tiled",  # a product's w, whose rows are its first axis, as kernels/portable/pack.cuh lays it out
    "stacked",  # the same, with rows that are all its axes but the last
    "filter",  # tiled, with its taps ahead of its channels
    "blocks",  # a quantised weight, as kernels/common/blocks.cuh lays it out
    "lossless",  # a lossless weight, as kernels/common/lossless.cuh lays it out
    "view",  # a part or another order of a dense buffer: `offset`, and `strides` for every axis, in elements
]


@dataclass(frozen=True)
class Operand:
    """A view of a buffer, which kernels see as a matrix. One buffer may have several views."""

    buffer: str
    shape: Shape
    dtype: DType
    role: Role = "scratch"
    layout: Layout = "dense"
    strides: tuple[Size, ...] = ()
    quantization: Quantization | None = None  # what kernels must decode, which may be LOSSLESS
    offset: Size = 0
    updates: str = ""  # the state tensor of which it is a later version

    @property
    def memory(self) -> str:
        """The name that a plan has for its buffer. All versions of a state tensor are one memory."""
        return self.updates or self.buffer

    @property
    def element_strides(self) -> tuple[Size, ...]:
        """Of each axis of a dense operand or a view."""
        if self.layout == "view":
            return self.strides
        return tuple(canonical(product(self.shape[axis + 1 :])) for axis in range(len(self.shape)))

    @property
    def runs(self) -> list[tuple[Size, Size]]:
        """The extents and strides of its leading axes, where neighbours that lie evenly count as one."""
        return even_runs(self.shape[:-1], self.element_strides[:-1])

    @property
    def has_whole_rows(self) -> bool:
        """Whether the elements of a row are neighbours."""
        return self.layout != "view" or self.columns == 1 or self.strides[-1] == 1

    @property
    def is_constant(self) -> bool:
        """Whether it changes only in a refit."""
        return self.role in ("weight", "fold")

    @property
    def is_packed(self) -> bool:
        return self.layout in ("tiled", "stacked", "filter")

    @property
    def tile_columns(self) -> int:
        return TILE_BYTES // self.dtype.bytes

    @property
    def rows(self) -> Size:
        return self.shape[0] if self.layout in ("tiled", "filter") else product(self.shape[:-1])

    @property
    def columns(self) -> Size:
        if self.layout == "filter":
            return product((round_up(fixed(self.shape[1]), self.tile_columns), *self.shape[2:]))
        return product(self.shape[1:] if self.layout == "tiled" else self.shape[-1:])

    @property
    def pitch(self) -> Size:
        """The elements that a row takes."""
        if self.layout == "dense":
            return self.columns
        if self.layout == "strips":
            return self.strides[-1]
        if self.layout == "view":
            return self.runs[-1][1] if self.runs else self.columns
        return combine("*", combine("cdiv", self.columns, self.tile_columns), self.tile_columns)

    @property
    def alignment(self) -> int:
        """A number of elements that divides every row's start and length: at most 8, or 16 of one byte."""
        most = max(ALIGNMENT, ACCESS_BYTES // self.dtype.bytes)
        if self.layout == "view":
            starts = divisor(self.columns, self.offset, *(stride for _, stride in self.runs))
            return math.gcd(starts, most) if self.has_whole_rows else 1
        return math.gcd(self.columns, most) if isinstance(self.columns, int) else 1

    @property
    def is_aligned(self) -> bool:
        """Whether every row starts where TMA can read, at any size."""
        if self.layout == "view" and (len(self.runs) > 1 or 0 in self.strides):
            return False
        return self.layout not in ("dense", "view") or self.alignment * self.dtype.bytes % ACCESS_BYTES == 0

    @property
    def is_lossless(self) -> bool:
        return self.quantization == LOSSLESS

    @property
    def blocks(self) -> Blocks:
        assert self.quantization
        return (LosslessBlocks if self.is_lossless else Blocks)(self.quantization, self.dtype)

    @property
    def bytes(self) -> Size:
        if self.quantization:
            return self.blocks.bytes(self.rows, self.columns)
        if self.layout == "strips":
            return product((self.shape[0], self.strides[0], self.dtype.bytes))
        return product((self.rows, self.pitch, self.dtype.bytes))

    @property
    def least_bytes(self) -> Size:
        """Without padding."""
        if self.quantization:
            return combine("*", self.rows, self.blocks.row_bytes(fixed(self.shape[-1])))
        return self.bytes if self.layout == "strips" else product((self.dtype.bytes, *self.shape))


def even_runs(shape: Shape, strides: Sequence[Size]) -> list[tuple[Size, Size]]:
    runs: list[tuple[Size, Size]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if runs and extent != 1 and runs[-1][1] == canonical(("*", extent, stride)):
            runs[-1] = canonical(("*", runs[-1][0], extent)), stride
        elif extent != 1:
            runs.append((extent, stride))
    return runs
