"""Conversions between float types on the host, rounded once, and a count of the values that one spoils."""

import bisect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from kimectl.base.dtypes import Array, DType, round_to_odd


def convert(array: Array, target: DType) -> Array:
    with np.errstate(all="ignore"):
        if array.dtype == np.float64 and target is DType.BF16 and array.ndim:
            # Going by way of f32 can only mislead where it lands on a tie.
            single = array.astype(np.float32)
            if (ties := single.view(np.uint32).astype(np.uint16) == 0x8000).any():
                single[ties] = round_to_odd(array[ties])
            array = single
        elif array.itemsize == 8 and target.bytes < 4:
            array = round_to_odd(array)
        elif array.itemsize < 4 and array.dtype != target.numpy and target.is_float:
            # Exact, and ml_dtypes lacks direct casts between some of its types.
            array = array.astype(np.float32)
        return array.astype(target.numpy, copy=False)


@dataclass(frozen=True)
class Census:
    """How many of a tensor's values are of each kind, on their way to another type."""

    nan: int
    infinite: int
    overflowing: int  # finite, but not afterwards
    vanishing: int  # not zero, but zero afterwards
    surviving: int  # not zero afterwards; counted only where any value could vanish


@dataclass(frozen=True)
class Bands:
    """The bits of the least magnitude of each kind, for one cast. Positive floats sort as their bits do."""

    source: DType
    surviving: int
    overflowing: int
    infinite: int
    nan: int

    @property
    def bounds(self) -> tuple[int, ...]:
        """A census needs the number of magnitudes that are at least each of these."""
        small = (1, self.surviving) if self.surviving > 1 else ()
        return tuple(sorted({*small, self.overflowing, self.infinite, self.nan}))

    def census(self, at_least: Mapping[int, int]) -> Census:
        surviving = at_least.get(self.surviving, 0)
        return Census(
            nan=at_least[self.nan],
            infinite=at_least[self.infinite] - at_least[self.nan],
            overflowing=at_least[self.overflowing] - at_least[self.infinite],
            vanishing=at_least.get(1, 0) - surviving,
            surviving=surviving,
        )

    def count(self, blocks: Iterable[Array]) -> Census:
        """Of values on the host. Integers' comparisons are many times quicker than 16-bit floats'."""
        at_least, size = dict.fromkeys(self.bounds, 0), self.source.bytes
        sign = 1 << 8 * size - 1
        for block in blocks:
            bits = block.astype(self.source.numpy, copy=False).view(f"u{size}")
            largest = _largest_bits(bits)
            if reached := [bound for bound in at_least if bound <= largest]:
                magnitudes = bits & (sign - 1)
                for bound in reached:
                    at_least[bound] += int(np.count_nonzero(magnitudes >= bound))
        return self.census(at_least)


def _largest_bits(bits: Array) -> int:
    sign = 1 << 8 * bits.itemsize - 1
    return max(int(bits.view(f"i{bits.itemsize}").max(initial=0)), int(bits.max(initial=0)) - sign)


def largest_magnitude(blocks: Iterable[Array], dtype: DType) -> float:
    """NaN, if any value is."""
    bits = (_largest_bits(block.astype(dtype.numpy, copy=False).view(f"u{dtype.bytes}")) for block in blocks)
    return float(np.array([max(bits, default=0)], f"u{dtype.bytes}").view(dtype.numpy)[0])


@cache
def bands(source: DType, target: DType) -> Bands:
    def first(dtype: DType, holds: Callable[[Array], object]) -> int:
        def test(bits: int) -> bool:
            with np.errstate(invalid="ignore"):
                return bool(holds(convert(np.array([bits], f"u{source.bytes}").view(source.numpy), dtype)[0]))

        return bisect.bisect_left(range((1 << 8 * source.bytes - 1) - 1), True, key=test)

    return Bands(
        source,
        surviving=first(target, lambda value: value != 0),
        overflowing=first(target, lambda value: not np.isfinite(value)),
        infinite=first(source, lambda value: not np.isfinite(value)),
        nan=first(source, np.isnan),
    )
