"""`group_norm`, and the two launches that find its statistics."""

import math
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import fixed
from kimectl.ir.node import Node, Op, Standalone

PART_PIXELS = 256


@dataclass(frozen=True)
class Groups:
    """The options of the norm and of its statistics."""

    count: int
    pixels: int  # of one image


def _as_pixels(x: Array) -> Array:
    return x.astype(np.float64).reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])


def _by_groups(node: Node, x: Array) -> Array:
    return x.reshape(*x.shape[:-1], node.options.count, x.shape[-1] // node.options.count)


class _GroupNorm(Op):
    """Of x, gamma, beta and eps. The passes write it out in the other two ops and elementwise work."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, gamma, beta, eps = (each.astype(np.float64) for each in arguments)
        groups = _by_groups(node, _as_pixels(x))
        centred = groups - groups.mean(axis=(1, 3), keepdims=True)
        spread = np.sqrt((centred * centred).mean(axis=(1, 3), keepdims=True) + eps)
        return np.asarray((centred / spread).reshape(x.shape) * gamma + beta)


class _GroupParts(Standalone):
    """[N, parts, 2, C]: each channel's mean over PART_PIXELS pixels, and its sum of squares about that."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        x = _as_pixels(arguments[0])
        parts = np.split(x, range(PART_PIXELS, x.shape[1], PART_PIXELS), axis=1)
        return np.stack([np.stack([each.mean(1), each.var(1) * each.shape[1]], 1) for each in parts], 1)


class _GroupStatistics(Standalone):
    """From the parts and eps, [N, 2, C]: the mean of each channel's group, and 1 over its deviation."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        parts, pixels = _by_groups(node, arguments[0].astype(np.float64)), node.options.pixels
        means, squares, width = parts[:, :, 0], parts[:, :, 1], parts.shape[-1]
        counts = np.minimum(pixels - np.arange(0, pixels, PART_PIXELS), PART_PIXELS)[:, None, None]
        mean = (means * counts).sum(axis=(1, 3), keepdims=True) / (pixels * width)
        variance = (squares + counts * (means - mean) ** 2).sum(axis=(1, 3), keepdims=True) / (pixels * width)
        both = np.concatenate([mean, 1 / np.sqrt(variance + arguments[1])], axis=1).repeat(width, axis=-1)
        return both.reshape(len(parts), 2, fixed(node.shape[-1]))


GROUP_NORM = _GroupNorm("group_norm", ("x", "gamma", "beta"))
GROUP_PARTS = _GroupParts("group_parts", ("x",), internal=True)
GROUP_STATISTICS = _GroupStatistics("group_statistics", ("parts",), internal=True)
