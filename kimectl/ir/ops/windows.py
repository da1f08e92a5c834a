"""Ops that read a window: convolutions, their gradients and poolings.

Their references store no padding: each tap pairs the pixels that it reaches with a part of the output.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import Size, evaluate, fixed, format_shape, product, resolve
from kimectl.ir import geometry
from kimectl.ir.geometry import Option, per_axis, plain_window, read_filter, read_image, taps
from kimectl.ir.node import Node, Op, Window
from kimectl.ir.ops.products import Product

_SLIDING = ("stride", "padding", "dilation", "groups")


class WindowOp(Op):
    """It reads stored operands. A spec gives its options as whole numbers, lists of them, or flags."""

    options: ClassVar[tuple[str, ...]] = ()
    required: ClassVar[int] = 0  # how many of them have no default

    def apply(self, operands: tuple[Node, ...], dtype: DType, options: Mapping[str, Option]) -> Node:
        """Its node, or an error that says why the operands do not fit."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Product, WindowOp):
    rank: int = 2
    options: ClassVar[tuple[str, ...]] = _SLIDING

    def window(self, options: Mapping[str, Option]) -> Window:
        """With one tap on each axis."""
        return plain_window(self.rank, **{name: options[name] for name in _SLIDING if name in options})

    def size(self, options: Mapping[str, Option]) -> tuple[int, ...] | None:
        return per_axis("size", options["size"], self.rank, 1) if "size" in options else None


class Forward(Convolution):
    def apply(self, operands: tuple[Node, ...], dtype: DType, options: Mapping[str, Option]) -> Node:
        x, w = operands
        batch, extents, channels = read_image("x", x, self.rank)
        filters, depth, window = read_filter(w, self.window(options))
        if channels != depth * window.groups:
            hint = "; images are channels-last, unless an input has `layout: nchw`"
            raise InputError(
                f"{x.description} has {channels} channels, but {w.description} with groups={window.groups}"
                f" takes {depth * window.groups}{hint if extents[0] == depth * window.groups else ''}"
            )
        shape = (batch, *geometry.output_extents(extents, window), filters)
        return Node(self, operands, shape, dtype, window=window)

    def same_padding(self, w: Node, options: Mapping[str, Option]) -> Option:
        _, _, window = read_filter(w, self.window(options))
        spans = geometry.window_spans(window)
        if max(window.stride) > 1 or any(span % 2 == 0 for span in spans):
            raise InputError(
                "padding=same needs stride 1 and a window of odd size, since both sides are padded alike, but"
                f" the stride is {format_shape(window.stride)} and the window spans {format_shape(spans)}"
            )
        return tuple(span // 2 for span in spans)

    def reference(self, node: Node, *arguments: Array) -> Array:
        assert node.window
        x, w = (np.asarray(each, np.float64) for each in arguments)
        x = x[..., : w.shape[1] * node.window.groups]  # the passes may pad an image's channels
        y, filters = filled(node, x, 0.0), _by_tap(w, node.window)
        for tap, read, written in taps(node.window, x.shape, y.shape):
            _add(y[written], _by_group(x[read], node.window) @ filters[tap].swapaxes(1, 2))
        return y

    def flops(self, node: Node) -> Size:
        return product((2, *node.shape, *node.args[1].shape[1:]))

    def fan_in(self, node: Node, dims: Mapping[str, int]) -> float:
        return math.prod(resolve(node.args[1].shape[1:], {}))


class DataGradient(Convolution):
    options = (*_SLIDING, "size")

    def apply(self, operands: tuple[Node, ...], dtype: DType, options: Mapping[str, Option]) -> Node:
        dy, w = operands
        batch, outputs, channels = read_image("dy", dy, self.rank)
        filters, depth, window = read_filter(w, self.window(options))
        if channels != filters:
            raise InputError(
                f"{dy.description} has {channels} channels, but {w.description} has {filters} filters"
            )
        axes = zip(outputs, window.stride, geometry.window_spans(window), window.padding, strict=True)
        smallest = tuple(
            max(1, (count - 1) * stride + span - 2 * padding) for count, stride, span, padding in axes
        )
        extents = self.size(options) or smallest
        geometry.check_fits(dy, extents, window)
        if (width := depth * window.groups) > geometry.LARGEST:
            raise InputError(f"the result has {width} channels, past the limit of {geometry.LARGEST}")
        return Node(self, operands, (batch, *extents, width), dtype, window=window)

    def reference(self, node: Node, *arguments: Array) -> Array:
        assert node.window
        dy, w = (np.asarray(each, np.float64) for each in arguments)
        dx, filters = filled(node, dy, 0.0), _by_tap(w, node.window)
        for tap, read, written in taps(node.window, dx.shape, dy.shape):
            _add(dx[read], _by_group(dy[written], node.window) @ filters[tap])
        return dx

    def flops(self, node: Node) -> Size:
        return product((2, *node.args[0].shape, *node.args[1].shape[1:]))

    def fan_in(self, node: Node, dims: Mapping[str, int]) -> float:
        assert node.window
        reaching = math.prod(node.window.taps) / math.prod(node.window.stride)
        return fixed(node.args[1].shape[0]) // node.window.groups * max(1, reaching)


class WeightGradient(Convolution):
    options = (*_SLIDING, "size")

    def apply(self, operands: tuple[Node, ...], dtype: DType, options: Mapping[str, Option]) -> Node:
        x, dy = operands
        batch, extents, channels = read_image("x", x, self.rank)
        other_batch, outputs, filters = read_image("dy", dy, self.rank)
        if batch != other_batch:
            raise InputError(f"the batches of {x.description} and {dy.description} differ")
        window = self.window(options)
        geometry.check_divides(window, channels, f"channels of {x.description}")
        geometry.check_divides(window, filters, f"channels of {dy.description}")
        window = replace(window, taps=self.size(options) or geometry.only_taps(extents, outputs, window))
        geometry.check_fits(dy, extents, window)
        return Node(self, operands, (filters, channels // window.groups, *window.taps), dtype, window=window)

    def reference(self, node: Node, *arguments: Array) -> Array:
        assert node.window
        x, dy = (np.asarray(each, np.float64) for each in arguments)
        dw = np.zeros((dy.shape[-1], x.shape[-1] // node.window.groups, *node.window.taps))
        by_tap = np.moveaxis(dw, (0, 1), (-2, -1))
        for tap, read, written in taps(node.window, x.shape, dy.shape):
            sums = _by_group(dy[written], node.window).swapaxes(1, 2) @ _by_group(x[read], node.window)
            by_tap[tap] = sums.reshape(dw.shape[:2])
        return dw

    def flops(self, node: Node) -> Size:
        assert node.window
        x, dy = node.args
        return product((2, *dy.shape, *node.window.taps, fixed(x.shape[-1]) // node.window.groups))

    def fan_in(self, node: Node, dims: Mapping[str, int]) -> float:
        """For each image."""
        return math.prod(resolve(node.args[1].shape[1:-1], {}))


class _GradientParts(WeightGradient):
    """A weight gradient as [parts, filters, columns], each part over a stretch of dy's pixels."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, dy = arguments
        parts, pixels = np.zeros(resolve(node.shape, {})), math.prod(dy.shape[:-1])
        stretch = max(1, evaluate(geometry.part_pixels(pixels, len(parts)), {}))
        owners = np.arange(pixels).reshape(*dy.shape[:-1], 1) // stretch
        for index, part in enumerate(parts):
            dw = super().reference(node, x, np.where(owners == index, dy.astype(np.float64), 0))
            part[:, geometry.filter_places(dw.shape, None, part.shape[1])] = dw
        return parts


@dataclass(frozen=True, eq=False, repr=False)
class MaxPool(WindowOp):
    """Only its node's shape shows `ceil_mode`."""

    rank: int = 2
    options: ClassVar[tuple[str, ...]] = ("kernel", "stride", "padding", "dilation", "ceil_mode")
    required = 1

    def apply(self, operands: tuple[Node, ...], dtype: DType, options: Mapping[str, Option]) -> Node:
        batch, extents, channels = read_image("x", operands[0], self.rank)
        window, outputs = geometry.pooling_window(extents, options)
        return Node(self, operands, (batch, *outputs, channels), dtype, window=window)

    def reference(self, node: Node, *arguments: Array) -> Array:
        assert node.window
        x = np.asarray(arguments[0], np.float64)
        y = filled(node, x, -np.inf)
        for _, read, written in taps(node.window, x.shape, y.shape):
            np.maximum(y[written], x[read], out=y[written])
        return y


class _Mean(WindowOp):
    """Over its node's `axes`, which are neighbours of fixed sizes."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        x = np.asarray(arguments[0], np.float64)
        return np.asarray(x.mean(axis=node.axes, keepdims=len(node.shape) == x.ndim))


def filled(node: Node, image: Array, value: float) -> Array:
    """An array of the node's shape, at the batch size of `image`."""
    return np.full((len(image), *resolve(node.shape[1:], {})), value)


def _by_tap(w: Array, window: Window) -> Array:
    """[K, C / groups, *taps] as [*taps, groups, K / groups, C / groups]."""
    taps_first = np.ascontiguousarray(np.moveaxis(w, (0, 1), (-2, -1)))
    return taps_first.reshape(*window.taps, window.groups, -1, w.shape[1])


def _by_group(image: Array, window: Window) -> Array:
    """[..., C] as [groups, pixels, C / groups]."""
    return image.reshape(-1, window.groups, image.shape[-1] // window.groups).swapaxes(0, 1)


def _add(image: Array, by_group: Array) -> None:
    image += by_group.swapaxes(0, 1).reshape(image.shape)


for _rank in (1, 2, 3):
    Forward(f"conv{_rank}d", ("x", "w"), _rank)
    DataGradient(f"conv{_rank}d_dgrad", ("dy", "w"), _rank)
    WeightGradient(f"conv{_rank}d_wgrad", ("x", "dy"), _rank)
    MaxPool(f"max_pool{_rank}d", ("x",), _rank, integral=True)
WGRAD_PARTS = _GradientParts("wgrad_parts", internal=True)
MEAN = _Mean("mean", ("x",))
