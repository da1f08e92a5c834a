"""Quantising rows of a weight, and the way back. The device's kernels give the same bits."""

import math
from functools import cache

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.tensors import Quantization, Weight

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_INT4_OFFSET = 8


def _of(weight: Weight) -> Quantization:
    assert weight.quantization
    return weight.quantization


def join(*parts: Array) -> Array:
    """Rows of the small form, from each row's bytes of codes, its scales and any zero points."""
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], axis=1)


def split(weight: Weight, rows: Array) -> list[Array]:
    """The parts that `join` takes."""
    small = _of(weight)
    end = weight.columns * small.bits // 8
    factors = rows[:, end:].copy().view(small.scale_dtype(weight.dtype).numpy)
    return [rows[:, :end], *np.split(factors, 2 if small.has_zeros else 1, axis=1)]


def quantize(weight: Weight, rows: Array) -> Array:
    """The small form of a matrix of finite values in the weight's dtype."""
    small = _of(weight)
    groups = rows.astype(np.float32, order="C").reshape(len(rows), weight.columns // small.group, small.group)
    ceiling, largest = np.float32(small.ceiling(weight.dtype)), np.float32(small.largest)
    if small.has_zeros:
        groups.clip(-ceiling, ceiling, out=groups)
        below, above = (np.abs(each(groups, axis=2, initial=0)) for each in (np.min, np.max))
        steps = below / largest + above / largest
    else:
        steps = np.minimum(np.abs(groups).max(axis=2), ceiling) / largest
    scales = steps.astype(small.scale_dtype(weight.dtype).numpy)
    divisors, factors = scales.astype(np.float32), [scales]
    groups[divisors == 0] = 0
    divisors[divisors == 0] = 1
    groups /= divisors[:, :, None]
    if small.has_zeros:
        zeros = np.minimum(np.rint(below / divisors), largest)
        np.rint(groups, out=groups)
        groups += zeros[:, :, None]
        factors.append(zeros.astype(scales.dtype))
    groups.clip(0 if small.has_zeros else -largest, largest, out=groups)
    codes = _encode(small.scheme, groups.reshape(rows.shape))
    return join(codes[:, ::2] | codes[:, 1::2] << 4 if small.bits == 4 else codes, *factors)


def _encode(scheme: str, quotients: Array) -> Array:
    """Each one's nearest code, in a byte. Ties go to the even code."""
    if scheme.startswith("u"):
        return quotients.astype(np.uint8)
    if scheme == "fp8":
        return quotients.astype(DType.E4M3.numpy).view(np.uint8)
    if scheme == "fp4":
        codes: Array = np.signbit(quotients).view(np.uint8) << 3
        magnitudes = np.abs(quotients)
        for below in range(len(_FP4_MAGNITUDES) - 1):
            middle = sum(_FP4_MAGNITUDES[below : below + 2]) / 2
            codes += magnitudes >= middle if below % 2 else magnitudes > middle
        return codes
    integers: Array = np.rint(quotients).astype(np.int8) + (_INT4_OFFSET if scheme == "int4" else 0)
    return integers.view(np.uint8)


@cache
def _numbers(scheme: str) -> Array:
    """For each byte, the numbers that it codes."""
    every = np.arange(256, dtype=np.uint8)
    if dtype := {"int8": DType.I8, "uint8": DType.U8, "fp8": DType.E4M3}.get(scheme):
        return every.view(dtype.numpy).astype(np.float32)
    magnitudes = np.array(_FP4_MAGNITUDES, np.float32)
    integers = np.arange(16) - (_INT4_OFFSET if scheme == "int4" else 0)
    nibbles = np.concatenate([magnitudes, -magnitudes]) if scheme == "fp4" else integers
    return np.stack([nibbles[every & 15], nibbles[every >> 4]], axis=1).astype(np.float32)


def numbers(scheme: str, codes: Array) -> Array:
    """What rows of bytes code, in f32."""
    table = _numbers(scheme)
    return table.take(codes, axis=0).reshape(len(codes), codes.shape[1] * table[0].size)


def dequantize(weight: Weight, rows: Array) -> Array:
    """The values that rows of the small form stand for, in the weight's dtype."""
    small = _of(weight)
    codes, scales, *zeros = split(weight, rows)
    groups = numbers(small.scheme, codes).reshape(*scales.shape, small.group)
    if zeros:
        groups -= zeros[0].astype(np.float32)[:, :, None]
    groups *= scales.astype(np.float32)[:, :, None]
    return groups.reshape(len(rows), weight.columns).astype(weight.dtype.numpy)


def squares(given: Array, dequantized: Array) -> Array:
    """Each row's sum of squared errors, beside its sum of squared values."""
    exact = given.astype(np.float32)
    parts = (dequantized.astype(np.float32) - exact, exact)
    return np.stack([np.einsum("...i,...i", part, part, dtype=np.float64) for part in parts], axis=-1)


def error_of(sums: Array) -> float:
    """The error's norm as a share of the values' norm, from `squares`."""
    lost, total = sums.reshape(-1, 2).sum(axis=0)
    return math.sqrt(lost / total) if total else 0.0
