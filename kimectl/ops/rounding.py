"""Rounding to a stored type, once and to nearest even, as the device does."""

import numpy as np

from kimectl.base.dtypes import Array, DType, round_to_odd
from kimectl.ops.formulas import BLOCK_ELEMENTS


def round_to(values: Array, dtype: DType) -> Array:
    """A new array of `dtype`. FP8 and integers saturate, and NaN becomes the integer 0."""
    flat = values.reshape(-1)
    result = np.empty(flat.shape, dtype.numpy)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, BLOCK_ELEMENTS):
            block = slice(start, start + BLOCK_ELEMENTS)
            result[block] = _prepare(flat[block].astype(np.float64), dtype)
    return result.reshape(values.shape)


def _prepare(values: Array, dtype: DType) -> Array:
    """Values that NumPy's own conversion to `dtype` takes to the right result."""
    if not dtype.is_float:
        limits = np.iinfo(dtype.numpy)
        return np.asarray(np.rint(np.nan_to_num(values).clip(limits.min, limits.max)))
    if dtype.is_fp8:
        return round_to_odd(values.clip(-dtype.largest, dtype.largest))
    return round_to_odd(values) if dtype is DType.BF16 else values
