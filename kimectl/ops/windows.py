"""NumPy references of the ops that read a window. Each takes its node, then its operands in float64.

Padding is never stored: each tap pairs the part of the image that it reaches with a part of the output.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import ceil_div, resolve
from kimectl.ops.node import Node, Window

Region = tuple[slice, ...]


def convolution(node: Node, x: Array, w: Array) -> Array:
    assert node.window
    y, filters = _filled(node, x, 0.0), _by_tap(w, node.window)
    for tap, read, written in taps(node.window, x.shape, y.shape):
        _add(y[written], _by_group(x[read], node.window) @ filters[tap].swapaxes(1, 2))
    return y


def data_gradient(node: Node, dy: Array, w: Array) -> Array:
    assert node.window
    dx, filters = _filled(node, dy, 0.0), _by_tap(w, node.window)
    for tap, read, written in taps(node.window, dx.shape, dy.shape):
        _add(dx[read], _by_group(dy[written], node.window) @ filters[tap])
    return dx


def weight_gradient(node: Node, x: Array, dy: Array) -> Array:
    assert node.window
    dw = np.zeros(resolve(node.shape, {}))
    by_tap = np.moveaxis(dw, (0, 1), (-2, -1))
    for tap, read, written in taps(node.window, x.shape, dy.shape):
        sums = _by_group(dy[written], node.window).swapaxes(1, 2) @ _by_group(x[read], node.window)
        by_tap[tap] = sums.reshape(dw.shape[:2])
    return dw


def max_pool(node: Node, x: Array) -> Array:
    assert node.window
    y = _filled(node, x, -np.inf)
    for _, read, written in taps(node.window, x.shape, y.shape):
        np.maximum(y[written], x[read], out=y[written])
    return y


def mean(node: Node, x: Array) -> Array:
    return np.asarray(x.mean(axis=node.axes, keepdims=len(node.shape) == x.ndim))


def channels_last(_node: Node, x: Array) -> Array:
    return np.moveaxis(x, 1, -1)


def _filled(node: Node, image: Array, value: float) -> Array:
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


def taps(
    window: Window, source: Sequence[int], result: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    """Each tap that reaches the image, with the pixels that it reads there and the outputs that they feed."""
    axes = [
        _axis_taps(window, axis, *pair)
        for axis, pair in enumerate(zip(source[1:-1], result[1:-1], strict=True))
    ]
    for combination in itertools.product(*axes):
        tap, read, written = zip(*combination, strict=True)
        yield tap, (slice(None), *read), (slice(None), *written)


def _axis_taps(window: Window, axis: int, extent: int, outputs: int) -> Iterator[tuple[int, slice, slice]]:
    stride = window.stride[axis]
    for tap in range(window.taps[axis]):
        # Output o reads the pixel o * stride + offset.
        offset = tap * window.dilation[axis] - window.padding[axis]
        first, stop = max(0, ceil_div(-offset, stride)), min(outputs, ceil_div(extent - offset, stride))
        if first < stop:
            yield tap, slice(first * stride + offset, stop * stride + offset, stride), slice(first, stop)
