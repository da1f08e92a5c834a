"""Conversions between float types on the host: rounded once, and checked for overflow."""

import bisect
from functools import cache

import numpy as np

from kimectl.dtypes import Array, DType, round_to_odd


def convert(array: Array, target: DType) -> Array:
    with np.errstate(all="ignore"):
        if array.itemsize == 8 and target.bytes < 4:
            array = round_to_odd(array)
        elif array.itemsize < 4 and array.dtype != target.numpy and target.is_float:
            # Exact, and ml_dtypes lacks direct casts between some of its types.
            array = array.astype(np.float32)
        return array.astype(target.numpy, copy=False)


def may_overflow(source: DType, target: DType) -> bool:
    """Whether the cast has a narrower range. Only then must the values be scanned."""
    return source.largest > target.largest


def overflows(array: Array, source: DType, target: DType) -> bool:
    """Whether a finite element would become infinite or NaN, given a cast that `may_overflow`."""
    first, infinity = _overflowing_bits(source, target)
    magnitudes = _magnitudes(array, source)
    return bool(
        magnitudes.max(initial=0) >= first and ((magnitudes >= first) & (magnitudes < infinity)).any()
    )


def is_finite(array: Array, dtype: DType) -> bool:
    """Of a type that has infinities. NumPy's own test is many times slower on 16-bit floats."""
    return bool(_magnitudes(array, dtype).max(initial=0) < _magnitudes(np.array([np.inf]), dtype)[0])


def _magnitudes(array: Array, dtype: DType) -> Array:
    bits: Array = array.astype(dtype.numpy, copy=False).view(f"u{dtype.bytes}")
    return bits & ((1 << 8 * dtype.bytes - 1) - 1)


@cache
def _overflowing_bits(source: DType, target: DType) -> tuple[int, int]:
    """Positive floats sort as their bits do, so those that overflow are one range of integers."""
    unsigned = f"u{source.bytes}"
    infinity = int(np.array(np.inf, source.numpy).view(unsigned))

    def lost(bits: int) -> bool:
        return not np.isfinite(convert(np.array([bits], unsigned).view(source.numpy), target)[0])

    return bisect.bisect_left(range(infinity), True, key=lost), infinity
