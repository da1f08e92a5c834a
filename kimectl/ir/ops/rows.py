"""Ops along the last axis. Their kernels do the elementwise work on both sides of them."""

import math
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape
from kimectl.ir.node import Node
from kimectl.ir.ops.elementwise import Function, normalized


@dataclass(frozen=True, eq=False, repr=False)
class RowOp(Function):
    precedence = 2


@dataclass(frozen=True, eq=False, repr=False)
class Norm(RowOp):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(RowOp):
    """It gives one value a row. With `keepdims`, its node's shape ends in a 1 in place of the axis."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        value = super().reference(node, *arguments)
        return value[..., 0] if value.ndim > len(node.shape) else value


def _along_rows(x: Node) -> Shape:
    if not x.shape:
        raise InputError(f"{x.description} has no axis -1")
    return x.shape


def _reduced(x: Node) -> Shape:
    return _along_rows(x)[:-1]


def _sum(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True))


def _mean(x: Array) -> Array:
    return np.asarray(_sum(x) / x.shape[-1])


def _max(x: Array) -> Array:
    return np.asarray(x.max(axis=-1, keepdims=True, initial=-math.inf))


def _argmax(x: Array) -> Array:
    """The first of equals, and the first NaN before any number."""
    return np.asarray(x.argmax(axis=-1, keepdims=True) if x.shape[-1] else np.zeros((*x.shape[:-1], 1)))


def _softmax(x: Array) -> Array:
    powers = np.exp(x - _max(x))
    return np.asarray(powers / _sum(powers))


def _log_softmax(x: Array) -> Array:
    shifted = x - _max(x)
    return np.asarray(shifted - np.log(_sum(np.exp(shifted))))


def _logsumexp(x: Array) -> Array:
    peak = _max(x)
    return np.where(np.isinf(peak), peak, peak + np.log(_sum(np.exp(x - peak))))


def _rms_norm(x: Array, gamma: Array, eps: Array) -> Array:
    return np.asarray(x / np.sqrt(_mean(x * x) + eps) * gamma)


def _layer_norm(x: Array, gamma: Array, beta: Array, eps: Array) -> Array:
    return np.asarray(_rms_norm(x - _mean(x), gamma, eps) + beta)


SOFTMAX = RowOp("softmax", ("x",), _softmax, _along_rows, never_negative=True)
SUM = Reduction("sum", ("x",), _sum, _reduced, integral=True)
LOG_SOFTMAX = RowOp("log_softmax", ("x",), _log_softmax, _along_rows)
LOGSUMEXP = Reduction("logsumexp", ("x",), _logsumexp, _reduced)
PROD = Reduction("prod", ("x",), lambda x: x.prod(axis=-1, keepdims=True), _reduced, integral=True)
AMAX = Reduction("amax", ("x",), _max, _reduced, integral=True)
ARGMAX = Reduction("argmax", ("x",), _argmax, _reduced, counts=True)
ROW_MEAN = Reduction("row_mean", ("x",), _mean, _reduced, internal=True)  # a `mean` of the last axis alone
RMS_NORM = Norm("rms_norm", ("x", "gamma"), _rms_norm, normalized, options={"eps": 1e-6})
LAYER_NORM = Norm("layer_norm", ("x", "gamma", "beta"), _layer_norm, normalized, options={"eps": 1e-5})
