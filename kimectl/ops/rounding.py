"""Rounding to a stored type, once and to nearest even, as the device does."""

import numpy as np

from kimectl.dtypes import Array, DType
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
    if dtype in (DType.E4M3, DType.E5M2):
        return _round_to_odd(values.clip(-dtype.largest, dtype.largest))
    return _round_to_odd(values) if dtype is DType.BF16 else values


def _round_to_odd(values: Array) -> Array:
    """Float32, truncated, with the last bit set where that lost anything.

    ml_dtypes converts by way of float32. Rounding to nearest there could land on a tie of the narrow
    type, which would then go the wrong way; an odd float32 is never such a tie.
    """
    single = values.astype(np.float32)
    truncated = single.view(np.uint32) - (np.abs(single) > np.abs(values))
    return np.asarray(truncated | (single != values)).view(np.float32)
