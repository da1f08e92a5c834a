"""The NumPy references that are more than one NumPy call. All compute in float64."""

import math

import numpy as np

from kimectl.dtypes import Array

# How many elements of a stored tensor are widened to float64 at a time.
BLOCK_ELEMENTS = 1 << 22


def relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0.0))


def leaky_relu(x: Array, negative_slope: Array) -> Array:
    return np.where(x > 0, x, x * negative_slope)


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


def gelu(x: Array) -> Array:
    # SciPy takes longer to import than a cached compile takes to run.
    from scipy.special import erfc

    # erfc(-z) is 1 + erf(z) without the cancellation in the negative tail.
    return np.asarray(0.5 * x * erfc(-x / math.sqrt(2)))


def gelu_tanh(x: Array) -> Array:
    # sigmoid(2z) is (1 + tanh(z)) / 2, likewise.
    return np.asarray(x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def batch_norm(x: Array, mean: Array, var: Array, gamma: Array, beta: Array, eps: Array) -> Array:
    return np.asarray((x - mean) / np.sqrt(var + eps) * gamma + beta)


def rms_norm(x: Array, gamma: Array, eps: Array) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * gamma)


def layer_norm(x: Array, gamma: Array, beta: Array, eps: Array) -> Array:
    return np.asarray(rms_norm(x - np.mean(x, axis=-1, keepdims=True), gamma, eps) + beta)


def linear(x: Array, w: Array) -> Array:
    """Takes its operands as stored: a whole bf16 weight would be four times its size in float64."""
    columns, depth = w.shape
    rows = x.reshape(-1, depth).astype(np.float64)
    result = np.empty((len(rows), columns))
    step = max(1, BLOCK_ELEMENTS // depth)
    for start in range(0, columns, step):
        result[:, start : start + step] = rows @ w[start : start + step].astype(np.float64).T
    return result.reshape(*x.shape[:-1], columns)
