"""A weight that comes quantised, whatever its layout: what its scales cover, and its checked values."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import ceil_div, format_shape
from kimectl.base.tensors import GROUP_MULTIPLE, SCHEMES, Weight
from kimectl.checkpoints.config import ModelConfig
from kimectl.tensorio.casts import convert
from kimectl.tensorio.mapped import LazyTensor, fetch
from kimectl.tensorio.quantize import join, numbers
from kimectl.tensorio.values import QuantizedValues, Values, row_chunks

# With this word in its `ignore:`, a weight takes the values that codes stand for, as if they were floats.
EXPANDED = "quantization"

_BLOCK = 128
_EXPANDING_ADVICE = f"to take the values that its codes stand for, add `ignore: [{EXPANDED}]`"


@dataclass(frozen=True)
class Codes:
    """Errors' texts continue a sentence that starts with the weight."""

    name: str
    kind: str  # int4, int8 or fp8
    shape: tuple[int, ...]
    rows: Callable[[int, int], Array]  # as in the small form, but integers are all unsigned
    scales_name: str
    scales: LazyTensor
    zeros: Callable[[], Array] | None = None  # unsigned, one for each scale
    order: LazyTensor | None = None  # each column's group

    @property
    def middle(self) -> int:
        """The zero point of symmetric codes."""
        return 0 if self.kind == "fp8" else 1 << SCHEMES[self.kind][0] - 1

    def scheme(self) -> str:
        """The simplest that holds them."""
        return f"u{self.kind}" if self.zeros and (self.zeros() != self.middle).any() else self.kind

    def is_reordered(self, width: int) -> bool:
        return bool(self.order and not is_plain_order(self.order, width))

    def tiling(self, config: ModelConfig, group: int = 0) -> "Tiling":
        """`group` is the spec's, which may settle a doubt."""
        (*stack, rows, columns), shape = self.shape, self.scales.shape
        if math.prod(shape) == 1:
            return Tiling((1, 1, 1), rows, columns)
        start = (
            f"has shape {format_shape(self.shape)}, and '{self.scales_name}', of shape {format_shape(shape)},"
        )
        tiles: set[tuple[int, int]] = set()
        if shape[: len(stack)] == tuple(stack) and len(shape) <= len(self.shape) and 0 not in shape:
            down, across = (*shape[len(stack) :], 1, 1)[:2]
            width = int((fetch(self.order.load()) == 0).sum()) if self.order else 0
            if across == 1 and down in (1, rows):
                tiles = {(rows // down, columns)}
            elif width and self._fitting({(1, width)}, down, across):
                tiles = {(1, width)}
            elif config.tiles:
                tiles = self._fitting(config.tiles, down, across)
                if not tiles:
                    raise InputError(
                        f"{start} does not fit the {_sizes(config.tiles)} blocks of {config.path}"
                    )
            else:
                tiles = self._usual_tiles(down, across, group)
            if len(tiles) == 1:
                return Tiling((math.prod(stack), down, across), *tiles.pop())
        advice = "load it from a folder whose config.json states one size in its `quantization_config`"
        if tiles:
            raise InputError(f"{start} could have a scale for each {_sizes(tiles)} block; {advice}")
        raise InputError(
            f"{start} has a scale neither for the tensor nor for each row, each group of a row or each "
            f"{_BLOCK}x{_BLOCK} block. If it has other blocks, {advice}"
        )

    def _usual_tiles(self, down: int, across: int, group: int) -> set[tuple[int, int]]:
        """What such a grid of scales could mean. Blocks may divide the matrix evenly, or overhang it."""
        rows, columns = self.shape[-2:]
        if down == rows and columns % across == 0:
            even = columns // across
            if even == group or even % GROUP_MULTIPLE:
                return {(1, even)}
            return self._fitting({(1, even), *((1, width) for width in (64, 128, 256))}, down, across)
        if not self._fitting({(_BLOCK, _BLOCK)}, down, across):
            return set()
        heights, widths = (
            {_BLOCK, extent // count} if extent % (count * GROUP_MULTIPLE) == 0 else {_BLOCK}
            for extent, count in ((rows, down), (columns, across))
        )
        return self._fitting(set(itertools.product(heights, widths)), down, across)

    def _fitting(self, tiles: set[tuple[int, int]], down: int, across: int) -> set[tuple[int, int]]:
        rows, columns = self.shape[-2:]
        return {
            (min(height, rows), min(width, columns))
            for height, width in tiles
            if (ceil_div(rows, height), ceil_div(columns, width)) == (down, across)
        }

    def factors(self, tiling: "Tiling", start: int, stop: int) -> tuple[Array, Array]:
        """These rows' scales and zero points."""
        matrices, down, across = tiling.grid
        matrix, row = np.divmod(np.arange(start, stop), self.shape[-2])
        lines = matrix % matrices * down + row // tiling.height
        first, last = lines.min(initial=matrices * down), lines.max(initial=0)
        scales = fetch(self.scales.load().reshape(-1, across)[first : last + 1])[lines - first]
        zeros = self.zeros().reshape(-1, across)[lines] if self.zeros else np.full(scales.shape, self.middle)
        return scales, zeros


@dataclass(frozen=True)
class Tiling:
    grid: tuple[int, int, int]  # the scales' shape as [matrices, down, across]
    # The rows and the columns that share a scale.
    height: int
    width: int


def _sizes(tiles: set[tuple[int, int]]) -> str:
    return " or ".join(f"{height}x{width}" for height, width in sorted(tiles))


def is_plain_order(groups: LazyTensor, width: int | None = None) -> bool:
    """Whether each column's group is that of its neighbours, or is not stated."""
    order = fetch(groups.load())
    width = width or max(1, int((order == 0).sum()))
    return bool((order == -1).all()) or np.array_equal(order, np.arange(order.size) // width)


@dataclass(frozen=True)
class _KeptValues:
    """The small form, with the codes as they are."""

    weight: Weight
    codes: Codes
    tiling: Tiling

    def rows(self, start: int, stop: int) -> Array:
        small = self.weight.quantization
        assert small
        codes, dtype = self.codes.rows(start, stop), small.scale_dtype(self.weight.dtype)
        across = np.arange(0, self.weight.columns, small.group) // self.tiling.width
        scales, zeros = (each[:, across] for each in self.codes.factors(self.tiling, start, stop))
        points = [zeros.astype(dtype.numpy)] if small.has_zeros else []
        return join(codes ^ 0x80 if small.scheme == "int8" else codes, convert(scales, dtype), *points)


@dataclass(frozen=True)
class _ExpandedValues:
    dtype: DType
    codes: Codes
    tiling: Tiling
    groups: Array  # of each column

    def rows(self, start: int, stop: int) -> Array:
        scales, zeros = (
            each.astype(np.float32).take(self.groups, axis=1)
            for each in self.codes.factors(self.tiling, start, stop)
        )
        scheme = f"u{self.codes.kind}" if self.codes.middle else self.codes.kind
        with np.errstate(over="ignore"):
            return convert((numbers(scheme, self.codes.rows(start, stop)) - zeros) * scales, self.dtype)


def checked_values(weight: Weight, codes: Codes, config: ModelConfig) -> Values:
    small, name = weight.quantization, codes.scales_name
    tiling = codes.tiling(config, small.group if small else 0)
    groups, reordered = np.arange(weight.columns) // tiling.width, codes.is_reordered(tiling.width)
    if EXPANDED in weight.ignore:
        if codes.order and reordered:
            groups = fetch(codes.order.load())
        if groups.shape != (weight.columns,) or set(groups.tolist()) != set(range(tiling.grid[2])):
            raise InputError(f"has a `g_idx` that does not share its columns among {tiling.grid[2]} groups")
        expanded = _ExpandedValues(weight.dtype, codes, tiling, groups.astype(np.intp))
        _check_finite(weight, DType.F32, expanded)
        return QuantizedValues(weight, expanded) if small else expanded
    assert small
    if small.scheme != (scheme := codes.scheme()) and small.scheme != f"u{codes.kind}":
        how = " quantised asymmetrically" if scheme != codes.kind else ""
        raise InputError(
            f"is {small.scheme}, but '{codes.name}' holds {codes.kind} codes{how}; set `quantize: {scheme}`"
        )
    if reordered:
        raise InputError(
            f"is quantised with activation reordering (`g_idx`), which `quantize:` cannot hold; "
            f"{_EXPANDING_ADVICE}"
        )
    if tiling.width % GROUP_MULTIPLE:
        raise InputError(
            f"has a scale in '{name}' for every {tiling.width} columns, "
            f"and groups are multiples of {GROUP_MULTIPLE}; {_EXPANDING_ADVICE}"
        )
    if tiling.width % small.group:
        raise InputError(
            f"has `group: {small.group}`, but '{name}' has a scale for every {tiling.width} columns; "
            f"set `group: {math.gcd(tiling.width, weight.columns)}`"
        )
    _check_finite(
        weight, small.scale_dtype(weight.dtype), _ExpandedValues(weight.dtype, codes, tiling, groups)
    )
    return _KeptValues(weight, codes, tiling)


def _check_finite(weight: Weight, scale_dtype: DType, values: _ExpandedValues) -> None:
    codes, name = values.codes, values.codes.scales_name
    largest = float(
        np.abs(convert(fetch(codes.scales.load()), scale_dtype).astype(np.float32)).max(initial=0)
    )
    if not math.isfinite(largest):
        raise InputError(f"has scales in '{name}' that are NaN or infinite as {scale_dtype}")
    may_overflow = largest * (2 * codes.middle or SCHEMES["fp8"][1]) > weight.dtype.largest / 2
    if may_overflow:  # then the scales' own rounding matters
        rounded = convert(fetch(codes.scales.load()), scale_dtype)
        values = replace(values, codes=replace(codes, scales=LazyTensor.of(rounded)))
    for start, stop in row_chunks(weight, 4 << 20) if may_overflow or codes.kind == "fp8" else ():
        if codes.kind == "fp8" and (codes.rows(start, stop) & 0x7F == 0x7F).any():
            raise InputError("has FP8 codes that are NaN")
        if may_overflow and not np.isfinite(values.rows(start, stop)).all():
            raise InputError(f"has values that overflow {weight.dtype} once '{name}' scales them")
