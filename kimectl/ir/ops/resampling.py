"""Average pooling and interpolation: each pixel is a weighted sum of others, with weights for each axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import Shape, fixed, product
from kimectl.ir.geometry import Option, per_axis, pooling_window, read_image
from kimectl.ir.node import Node, Window
from kimectl.ir.ops.axes import ACROSS
from kimectl.ir.ops.rows import ROW_MEAN
from kimectl.ir.ops.windows import MEAN, WindowOp

_CUBIC = -0.75  # the slope of the cubic kernel at a distance of one pixel, as in PyTorch
_FEW_PIXELS = 512  # which MEAN's kernel loads all at once


@dataclass(frozen=True, eq=False, repr=False)
class Resampling(WindowOp):
    rank: int = 0  # of a pooling

    def taps(self, node: Node, axis: int) -> tuple[Array, Array]:
        """Along this axis of the image, places and weights as [outputs, taps]. A place of -1 is left out."""
        raise NotImplementedError

    def reference(self, node: Node, *arguments: Array) -> Array:
        x = arguments[0].astype(np.float64)
        for axis in range(1, x.ndim - 1):
            places, weights = (each.T[(..., *[None] * (x.ndim - 1 - axis))] for each in self.taps(node, axis))
            pairs = zip(places, weights, strict=True)
            x = np.asarray(
                sum(np.where(at < 0, 0, x.take(at.ravel(), axis) * weight) for at, weight in pairs)
            )
        return x


def _sizes(node: Node, axis: int) -> tuple[int, int]:
    return fixed(node.args[0].shape[axis]), fixed(node.shape[axis])


def _stretches(starts: Array, stops: Array, counts: Array) -> tuple[Array, Array]:
    places = starts[:, None] + np.arange((stops - starts).max())
    return np.where(places < stops[:, None], places, -1), np.broadcast_to(1 / counts[:, None], places.shape)


def _whole_mean(x: Node, shape: Shape, dtype: DType) -> Node:
    """The kernels of a mean share the pixels among threads."""
    op = MEAN if fixed(product(x.shape[1:-1])) <= _FEW_PIXELS else ACROSS[ROW_MEAN]
    return Node(op, (x,), shape, dtype, axes=tuple(range(1, len(shape) - 1)))


@dataclass(frozen=True)
class Averaging:
    window: Window
    counts_padding: bool


class AveragePool(Resampling):
    options: ClassVar[tuple[str, ...]] = ("kernel", "stride", "padding", "ceil_mode", "count_include_pad")
    required = 1

    def apply(self, operands: tuple[Node, ...], dtype: DType, options: Mapping[str, Option]) -> Node:
        batch, extents, channels = read_image("x", operands[0], self.rank)
        window, outputs = pooling_window(extents, options)
        shape = (batch, *outputs, channels)
        if window.taps == extents and not any(window.padding):
            return _whole_mean(operands[0], shape, dtype)
        return Node(
            self, operands, shape, dtype, options=Averaging(window, bool(options.get("count_include_pad", 1)))
        )

    def taps(self, node: Node, axis: int) -> tuple[Array, Array]:
        (extent, outputs), window = _sizes(node, axis), node.options.window
        starts = np.arange(outputs) * window.stride[axis - 1] - window.padding[axis - 1]
        stops = np.minimum(starts + window.taps[axis - 1], extent + window.padding[axis - 1])
        first, end = np.maximum(starts, 0), np.minimum(stops, extent)
        return _stretches(first, end, stops - starts if node.options.counts_padding else end - first)


class AdaptivePool(Resampling):
    options: ClassVar[tuple[str, ...]] = ("size",)
    required = 1

    def apply(self, operands: tuple[Node, ...], dtype: DType, options: Mapping[str, Option]) -> Node:
        batch, _, channels = read_image("x", operands[0], self.rank)
        shape = (batch, *(outputs := per_axis("size", options["size"], self.rank, 1)), channels)
        return (
            _whole_mean(operands[0], shape, dtype)
            if max(outputs) == 1
            else Node(self, operands, shape, dtype)
        )

    def taps(self, node: Node, axis: int) -> tuple[Array, Array]:
        extent, outputs = _sizes(node, axis)
        starts, stops = (
            np.arange(outputs) * extent // outputs,
            -(-np.arange(1, outputs + 1) * extent // outputs),
        )
        return _stretches(starts, stops, stops - starts)


@dataclass(frozen=True)
class Interpolation:
    steps: tuple[float, ...]  # for each spatial axis, x's pixels for one of the result's
    cubic: bool
    align_corners: bool

    def origin(self, axis: int) -> float:
        """Where the result's first pixel lies along this axis of x."""
        return 0.0 if self.align_corners else self.steps[axis - 1] / 2 - 0.5


class _Interpolate(Resampling):
    def taps(self, node: Node, axis: int) -> tuple[Array, Array]:
        (extent, outputs), form = _sizes(node, axis), node.options
        at = np.arange(outputs)[:, None] * form.steps[axis - 1] + form.origin(axis)
        at = np.clip(at, -1 if form.cubic else 0, extent + 1)
        places = np.floor(at) + (np.arange(-1, 3) if form.cubic else np.arange(2))
        distance = np.abs(at - places)
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        far = _CUBIC * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, near, far) if form.cubic else 1 - distance
        return places.clip(0, extent - 1).astype(np.int64), weights


for _rank in (1, 2, 3):
    AveragePool(f"avg_pool{_rank}d", ("x",), _rank)
    AdaptivePool(f"adaptive_avg_pool{_rank}d", ("x",), _rank)
INTERPOLATE = _Interpolate("interpolate", ("x",))
