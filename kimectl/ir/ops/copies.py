"""Ops that move elements: the views that a spec can write, and the copies that the passes put in."""

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.sizes import fixed, format_shape, resolve
from kimectl.ir.geometry import filter_places, taps
from kimectl.ir.node import Node, Op
from kimectl.ir.ops.lookups import EMBEDDING
from kimectl.ir.ops.windows import filled


class View(Op):
    """Its operand in another order. It costs a launch unless its reader can take it so."""


class _Transpose(View):
    precedence = 3

    def apply(self, x: Node) -> Node:
        if len(x.shape) < 2:
            raise InputError(f".T swaps the last two axes, but it is given {x.description}")
        return transposed(x)

    def reference(self, node: Node, *arguments: Array) -> Array:
        return np.atleast_2d(arguments[0]).swapaxes(-1, -2)

    def describe(self, node: Node) -> str:
        name = node.args[0].name
        return f"{name}.T {format_shape(node.shape)}" if name else super().describe(node)


class _ChannelsLast(View):
    """It stands around each use of an input that is declared channels-first."""

    def apply(self, x: Node) -> Node:
        return Node(self, (x,), (x.shape[0], *x.shape[2:], x.shape[1]), x.dtype)

    def reference(self, node: Node, *arguments: Array) -> Array:
        return np.moveaxis(arguments[0], 1, -1)

    def describe(self, node: Node) -> str:
        return f"{node.args[0].name} (channels-last: {format_shape(node.shape)})"


class Copy(Op):
    """A launch that only corrects a layout, and does no elementwise work."""


class _SpaceToDepth(Copy):
    """An image with each of its windows as one pixel, padded with zeros to its node's shape."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        assert node.window
        (x,), copy = arguments, filled(node, arguments[0], 0.0)
        for tap, read, written in taps(node.window, x.shape, copy.shape):
            start = int(np.ravel_multi_index(tap, node.window.taps)) * x.shape[-1]
            copy[written][..., start : start + x.shape[-1]] = x[read]
        return copy


class _RepackFilter(Copy):
    """A filter as [columns / 64, filters, 64]. Its window is that of its image's SPACE_TO_DEPTH, if any."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        (w,), (tiles, filters, width) = arguments, resolve(node.shape, {})
        rows = np.zeros((filters, tiles * width))
        rows[: len(w), filter_places(w.shape, node.window, tiles * width)] = w
        return rows.reshape(filters, tiles, width).swapaxes(0, 1)


class _SumParts(Op):
    """A weight gradient from its WGRAD_PARTS. Its window is as REPACK_FILTER's."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        rows = arguments[0].sum(axis=0, dtype=np.float64)[: fixed(node.shape[0])]
        return np.asarray(rows[:, filter_places(node.shape, node.window, rows.shape[1])])


class _Dequantize(Op):
    """A quantised weight, written out in full, or only the rows that a second argument's ids pick.

    References are given it in full from the start.
    """

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:1]

    def reference(self, node: Node, *arguments: Array) -> Array:
        return EMBEDDING.reference(node, *arguments[::-1]) if arguments[1:] else arguments[0]


TRANSPOSE = _Transpose("transpose", internal=True, integral=True)
CHANNELS_LAST = _ChannelsLast("channels_last", internal=True, integral=True)
SPACE_TO_DEPTH = _SpaceToDepth("space_to_depth", internal=True)
PAD_CHANNELS = _SpaceToDepth("pad_channels", internal=True)  # where the windows are pixels
REPACK_FILTER = _RepackFilter("repack_filter", internal=True)
SUM_PARTS = _SumParts("sum_parts", internal=True)
DEQUANTIZE = _Dequantize("dequantize", internal=True)


def transposed(node: Node) -> Node:
    """`node` with its last two axes swapped. A vector counts as one row, as it does in broadcasting."""
    if node.is_single:
        return node
    if node.op is TRANSPOSE:
        return node.args[0]
    *batch, rows, columns = (1, *node.shape) if len(node.shape) == 1 else node.shape
    return Node(TRANSPOSE, (node,), (*batch, columns, rows), node.dtype)


def untransposed(node: Node) -> Node:
    """What a transpose is of, or else this node."""
    return node.args[0] if node.op is TRANSPOSE else node
