"""The NumPy references of the products. They take operands as stored, and compute in float64."""

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.ops.formulas import BLOCK_ELEMENTS
from kimectl.ops.node import SCALE_BLOCK


def linear(x: Array, w: Array) -> Array:
    """A piece of w at a time: a whole bf16 weight would be four times its size in float64."""
    columns, depth = w.shape
    rows = x.reshape(-1, depth).astype(np.float64)
    result = np.empty((len(rows), columns))
    step = max(1, BLOCK_ELEMENTS // depth)
    for start in range(0, columns, step):
        result[:, start : start + step] = rows @ w[start : start + step].astype(np.float64).T
    return result.reshape(*x.shape[:-1], columns)


def matmul(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64))


def scaled_linear(x: Array, w: Array, x_scale: Array, w_scale: Array) -> Array:
    rows = x.astype(np.float64) * x_scale.repeat(SCALE_BLOCK, axis=-1)
    blocks = np.split(w, range(SCALE_BLOCK, len(w), SCALE_BLOCK))
    pairs = zip(blocks, w_scale.astype(np.float64), strict=True)
    return np.concatenate([linear(rows, block * scales.repeat(SCALE_BLOCK)) for block, scales in pairs], -1)


def grouped_linear(x: Array, w: Array, ends: Array) -> Array:
    return ragged_linear(x, *w, ends)


def ragged_linear(x: Array, *rest: Array) -> Array:
    *matrices, ends = rest
    stops = np.maximum.accumulate(ends.astype(np.int64)).clip(0, len(x))
    result = np.zeros((len(x), max(map(len, matrices))))
    for w, start, stop in zip(matrices, (0, *stops), stops, strict=False):
        if start < stop:
            result[start:stop, : len(w)] = linear(x[start:stop, : w.shape[1]], w)
    return result
