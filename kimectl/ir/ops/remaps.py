"""Lookups that move elements along some axes, each axis by a rule of its own that needs no ids."""

from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import fixed
from kimectl.ir.node import Node
from kimectl.ir.ops.lookups import Lookup

PADDING_MODES = ("constant", "reflect", "edge", "wrap")


class Remap(Lookup):
    """Its node's `axes` are those that change."""

    def places(self, node: Node, axis: int, extent: int) -> Array:
        """For each place of the result along `axis`, that of x, which has this extent. -1 is the filler."""
        raise NotImplementedError

    def filler(self, node: Node) -> float:
        return 0.0

    def reference(self, node: Node, *arguments: Array) -> Array:
        (x,) = arguments
        for axis in node.axes:
            filler = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), self.filler(node)).astype(x.dtype)
            x = np.concatenate([x, filler], axis).take(self.places(node, axis, x.shape[axis]), axis)
        return x


@dataclass(frozen=True)
class Padding:
    widths: tuple[tuple[int, int], ...]  # before and after each axis; none is negative
    mode: str
    value: float = 0.0  # which x's dtype holds exactly


class _Pad(Remap):
    def places(self, node: Node, axis: int, extent: int) -> Array:
        own, widths = np.arange(extent), node.options.widths[axis]
        if node.options.mode == "constant":
            return np.pad(own, widths, constant_values=-1)
        return np.asarray(np.pad(own, widths, node.options.mode))

    def filler(self, node: Node) -> float:
        return float(node.options.value)


class _Flip(Remap):
    def places(self, node: Node, axis: int, extent: int) -> Array:
        return np.arange(extent)[::-1]


@dataclass(frozen=True)
class Nearness:
    steps: tuple[float, ...]  # for each spatial axis, x's pixels for one of the result's
    centred: bool  # a pixel lies at its middle, rather than at its start


class _Nearest(Remap):
    """Its coordinates are f32, as PyTorch's are, since their rounding decides which pixel is taken."""

    def places(self, node: Node, axis: int, extent: int) -> Array:
        own = np.arange(fixed(node.shape[axis]), dtype=np.float32) + np.float32(node.options.centred / 2)
        return np.asarray(
            np.minimum((own * np.float32(node.options.steps[axis - 1])).astype(np.int64), extent - 1)
        )


PAD = _Pad("pad", ("x",), integral=True)
FLIP = _Flip("flip", ("x",), integral=True)
NEAREST = _Nearest("nearest", ("x",), integral=True, internal=True)
