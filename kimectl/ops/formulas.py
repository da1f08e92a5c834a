"""The NumPy references that are more than one NumPy call. All compute in float64."""

import math

import numpy as np

from kimectl.base.dtypes import Array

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


def mul_no_nan(a: Array, b: Array) -> Array:
    return np.where(a == 0, 0.0, a * b)


def softmax(x: Array) -> Array:
    powers = np.exp(x - row_max(x))
    return np.asarray(powers / row_sum(powers))


def row_sum(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True))


def row_mean(x: Array) -> Array:
    return np.asarray(row_sum(x) / x.shape[-1])


def row_max(x: Array) -> Array:
    return np.asarray(x.max(axis=-1, keepdims=True, initial=-math.inf))


def transpose(x: Array) -> Array:
    return np.atleast_2d(x).swapaxes(-1, -2)
