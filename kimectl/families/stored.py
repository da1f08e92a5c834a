"""Tensors as they lie in device memory."""

import math
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, Size, combine, product, round_up
from kimectl.base.tensors import Quantization
from kimectl.families.blocks import Blocks
from kimectl.ops.node import TENSOR, Node

# TMA needs rows that start on multiples of this many bytes, and no access is wider.
ACCESS_BYTES = 16
# Packed layouts keep this many bytes of a row together: one row of a stage.
TILE_BYTES = 128
# The same two in 16-bit elements.
ALIGNMENT, TILE_COLUMNS = ACCESS_BYTES // 2, TILE_BYTES // 2


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in device memory, seen as a matrix. Its layout is one of:

    dense    rows are all its axes but the last
    padded   the same, with room after each row
    strips   the same, with rows that overlap: `strides` has each outer axis's, in elements
    tiled    a product's w, whose rows are its first axis, as kernels/portable/pack.cuh lays it out
    stacked  the same, with rows that are all its axes but the last
    filter   tiled, with its taps ahead of its channels
    blocks   a quantised weight, as kernels/common/blocks.cuh lays it out
    """

    name: str
    shape: Shape
    dtype: DType
    role: str  # input, weight, line, scratch for a value inside a line, or fold for one made of weights alone
    layout: str = "dense"
    strides: tuple[Size, ...] = ()
    quantization: Quantization | None = None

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
            return product((round_up(int(self.shape[1]), self.tile_columns), *self.shape[2:]))
        return product(self.shape[1:] if self.layout == "tiled" else self.shape[-1:])

    @property
    def pitch(self) -> Size:
        """The elements that a row takes."""
        if self.layout == "dense":
            return self.columns
        if self.layout == "strips":
            return self.strides[-1]
        return combine("*", combine("cdiv", self.columns, self.tile_columns), self.tile_columns)

    @property
    def alignment(self) -> int:
        """A number of elements that divides every row's start and length: at most 8, or 16 of one byte."""
        most = max(ALIGNMENT, ACCESS_BYTES // self.dtype.bytes)
        return math.gcd(self.columns, most) if isinstance(self.columns, int) else 1

    @property
    def is_aligned(self) -> bool:
        """Whether every row starts where TMA can read, at any size."""
        return self.layout != "dense" or self.alignment * self.dtype.bytes % ACCESS_BYTES == 0

    @property
    def bytes(self) -> Size:
        if self.quantization:
            return Blocks(self.quantization, self.dtype).bytes(self.rows, self.columns)
        if self.layout == "strips":
            return product((self.shape[0], self.strides[0], self.dtype.bytes))
        return product((self.rows, self.pitch, self.dtype.bytes))

    @property
    def least_bytes(self) -> Size:
        """Without padding."""
        if small := self.quantization:
            columns, scale = int(self.shape[-1]), small.scale_dtype(self.dtype)
            return combine("*", self.rows, columns * small.bits // 8 + columns // small.group * scale.bytes)
        return self.bytes if self.layout == "strips" else product((self.dtype.bytes, *self.shape))

    @property
    def node(self) -> Node:
        return Node(TENSOR, (), self.shape, self.dtype, name=self.name)
