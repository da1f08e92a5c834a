"""Weights that come quantised, in the compressed-tensors layout. Their codes are taken as they are.

A weight `w` is `w_packed` or `w` itself, with companions whose names start with its own.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import ceil_div, format_shape
from kimectl.base.tensors import GROUP_MULTIPLE, Quantization, Weight
from kimectl.checkpoints.config import ModelConfig
from kimectl.tensorio.casts import convert
from kimectl.tensorio.mapped import LazyTensor, fetch, take_rows
from kimectl.tensorio.quantize import dequantize, join
from kimectl.tensorio.values import row_chunks

PACKED = "_packed"
# Both multiply the codes, whatever the second's name suggests.
SCALES = ("_scale", "_scale_inv")

_BLOCK = 128
_BYTE_SCHEMES: dict[DType | str, str] = {DType.E4M3: "fp8", DType.I8: "int8"}


@dataclass(frozen=True)
class CompressedValues:
    weight: Weight
    small: Quantization
    codes: Callable[[], Array]
    scales: Callable[[], Array]
    grid: tuple[int, int, int]  # the scales' shape as [matrices, down, across]
    tile: tuple[int, int]  # the rows and columns that share a scale

    def rows(self, start: int, stop: int) -> Array:
        stored = self.codes()
        matrix, row = np.divmod(np.arange(start, stop), self.weight.shape[-2])
        codes: Array = np.ascontiguousarray(take_rows(stored, start, stop)).view(np.uint8)
        if stored.itemsize == 4 and self.small.bits == 8:
            codes = codes ^ 0x80  # packed codes are offset to be unsigned, as our four-bit ones are
        lines = matrix % self.grid[0] * self.grid[1] + row // self.tile[0]
        first, last = lines.min(initial=math.prod(self.grid[:2])), lines.max(initial=0)
        scales = fetch(self.scales().reshape(-1, self.grid[2])[first : last + 1])[lines - first]
        across = np.arange(0, self.weight.columns, self.small.group) // self.tile[1]
        return join(codes, convert(scales, self.small.scale_dtype(self.weight.dtype))[:, across])


def keys_of(weight: Weight, key: str, tensors: Mapping[str, LazyTensor]) -> list[str]:
    """The tensors that give `weight` under the name `key`: that one alone, or codes and their companions."""
    if not weight.quantization:
        return [key]
    scales = [key + suffix for suffix in SCALES if key + suffix in tensors][:1]
    if key + PACKED in tensors:
        codes = key + PACKED
    elif scales and isinstance(dtype := tensors[key].dtype, DType) and dtype.bytes == 1:
        codes = key
    else:
        return [key]
    others = (key + suffix for suffix in ("_shape", "_zero_point", "_g_idx"))
    return [codes, *scales, *(name for name in others if name in tensors)]


def packed_floats(key: str, tensors: Mapping[str, LazyTensor]) -> str:
    """The name of the format whose codes are packed in bytes."""
    scales = tensors.get(key + SCALES[0])
    return "NVFP4" if scales and scales.dtype is DType.E4M3 else "MXFP4"


def is_symmetric(zero_points: LazyTensor) -> bool:
    """Packed ones are offset, so that all bits zero mean the most negative point."""
    return zero_points.dtype is not DType.I32 and not fetch(zero_points.load()).any()


def is_plain_order(groups: LazyTensor, width: int | None = None) -> bool:
    """Whether each column's group is that of its neighbours, or is not stated."""
    order = fetch(groups.load())
    width = width or max(1, int((order == 0).sum()))
    return bool((order == -1).all()) or np.array_equal(order, np.arange(order.size) // width)


def is_compressed(key: str, tensors: Mapping[str, LazyTensor]) -> bool:
    return key + PACKED in tensors or tensors[key].dtype in _BYTE_SCHEMES


def compressed_values(
    weight: Weight, key: str, tensors: Mapping[str, LazyTensor], config: ModelConfig
) -> CompressedValues:
    """Checked values. An error's text continues a sentence that starts with the weight."""
    small = weight.quantization
    assert small
    if weight.transpose:
        raise InputError("says `transpose: true`, but a quantised checkpoint's rows cannot become columns")
    codes = _codes(weight, small, key, tensors)
    if not (name := next((key + suffix for suffix in SCALES if key + suffix in tensors), None)):
        raise InputError(f"comes as {small.scheme} codes without their scales; give '{key}_scale' too")
    scales = tensors[name]
    if not (isinstance(scales.dtype, DType) and scales.dtype.is_float):
        raise InputError(f"needs floats as its scales, and '{name}' is {scales.dtype}")
    grid, tile = _tiling(weight, name, scales.shape, config)
    _check_plain(key, tensors, tile[1])
    if tile[1] % GROUP_MULTIPLE:
        raise InputError(
            f"has a scale in '{name}' for every {tile[1]} columns, "
            f"and groups are multiples of {GROUP_MULTIPLE}"
        )
    if tile[1] % small.group:
        raise InputError(
            f"has `group: {small.group}`, but '{name}' has a scale for every {tile[1]} columns; "
            f"set `group: {tile[1]}`"
        )
    values = CompressedValues(weight, small, codes.load, scales.load, grid, tile)
    _check_finite(values, name)
    return values


def _codes(weight: Weight, small: Quantization, key: str, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
    name = key + PACKED if key + PACKED in tensors else key
    codes, shapes = tensors[name], {}
    if name == key:
        shapes = {_BYTE_SCHEMES[codes.dtype]: weight.shape}
    elif codes.dtype is DType.I32:
        shapes = {f"int{bits}": (*weight.shape[:-1], weight.columns * bits // 32) for bits in (4, 8)}
    else:
        form = packed_floats(key, tensors) if codes.dtype is DType.U8 else codes.dtype
        raise InputError(f"comes packed as {form} in '{name}'; only int4 and int8 packed in i32 load")
    if stated := tensors.get(f"{key}_shape"):
        shape = tuple(fetch(stated.load().reshape(-1)[:8]).tolist())
        if shape != weight.shape:
            raise InputError(f"needs shape {format_shape(weight.shape)}, but '{key}_shape' is {list(shape)}")
    scheme = next((scheme for scheme, shape in shapes.items() if shape == codes.shape), None)
    if not scheme:
        wanted = format_shape(shapes.get(small.scheme, weight.shape))
        raise InputError(f"needs '{name}' to have shape {wanted}, not {format_shape(codes.shape)}")
    if scheme != small.scheme:
        raise InputError(f"is {small.scheme}, but '{name}' holds {scheme} codes; set `quantize: {scheme}`")
    return codes


def _tiling(
    weight: Weight, name: str, shape: tuple[int, ...], config: ModelConfig
) -> tuple[tuple[int, int, int], tuple[int, int]]:
    *stack, rows, columns = weight.shape
    if math.prod(shape) == 1:
        return (1, 1, 1), (rows, columns)
    start = f"has shape {format_shape(weight.shape)}, and '{name}', of shape {format_shape(shape)},"
    tiles: set[tuple[int, int]] = set()
    if shape[: len(stack)] == tuple(stack) and len(shape) <= len(weight.shape) and 0 not in shape:
        down, across = (*shape[len(stack) :], 1, 1)[:2]
        if across == 1 and down in (1, rows):
            tiles = {(rows // down, columns)}
        elif config.tiles:
            tiles = _fitting(config.tiles, weight, down, across)
            if not tiles:
                raise InputError(f"{start} does not fit the {_sizes(config.tiles)} blocks of {config.path}")
        else:
            tiles = _usual_tiles(weight, down, across)
        if len(tiles) == 1:
            return (math.prod(stack), down, across), tiles.pop()
    advice = "load it from a folder whose config.json states one size in its `quantization_config`"
    if tiles:
        raise InputError(f"{start} could have a scale for each {_sizes(tiles)} block; {advice}")
    raise InputError(
        f"{start} has a scale neither for the tensor nor for each row, each group of a row or each "
        f"{_BLOCK}x{_BLOCK} block. If it has other blocks, {advice}"
    )


def _usual_tiles(weight: Weight, down: int, across: int) -> set[tuple[int, int]]:
    """What such a grid of scales could mean. Blocks may divide the matrix evenly, or overhang its edge."""
    rows, columns = weight.shape[-2:]
    assert weight.quantization
    if down == rows and columns % across == 0:
        even = columns // across
        if even == weight.quantization.group or even % GROUP_MULTIPLE:
            return {(1, even)}
        return _fitting({(1, even), *((1, width) for width in (64, 128, 256))}, weight, down, across)
    if not _fitting({(_BLOCK, _BLOCK)}, weight, down, across):
        return set()
    heights, widths = (
        {_BLOCK, extent // count} if extent % (count * GROUP_MULTIPLE) == 0 else {_BLOCK}
        for extent, count in ((rows, down), (columns, across))
    )
    return _fitting(set(itertools.product(heights, widths)), weight, down, across)


def _fitting(tiles: set[tuple[int, int]], weight: Weight, down: int, across: int) -> set[tuple[int, int]]:
    rows, columns = weight.shape[-2:]
    return {
        (min(height, rows), min(width, columns))
        for height, width in tiles
        if (ceil_div(rows, height), ceil_div(columns, width)) == (down, across)
    }


def _sizes(tiles: set[tuple[int, int]]) -> str:
    return " or ".join(f"{height}x{width}" for height, width in sorted(tiles))


def _check_plain(key: str, tensors: Mapping[str, LazyTensor], width: int) -> None:
    """Some symmetric checkpoints store zero points and orders that change nothing."""
    advice = "; use a symmetric checkpoint without reordering, or the unquantised weights"
    if (zeros := tensors.get(f"{key}_zero_point")) and not is_symmetric(zeros):
        raise InputError(f"is quantised asymmetrically: it has '{key}_zero_point'{advice}")
    if (groups := tensors.get(f"{key}_g_idx")) and not is_plain_order(groups, width):
        raise InputError(f"is quantised with activation reordering: it has '{key}_g_idx'{advice}")


def _check_finite(values: CompressedValues, name: str) -> None:
    weight, small = values.weight, values.small
    scale_dtype = small.scale_dtype(weight.dtype)
    largest = float(np.abs(convert(fetch(values.scales()), scale_dtype).astype(np.float32)).max(initial=0))
    if not math.isfinite(largest):
        raise InputError(f"has scales in '{name}' that are NaN or infinite as {scale_dtype}")
    may_overflow = largest * (small.largest + 1) > weight.dtype.largest
    for start, stop in row_chunks(weight, 4 << 20) if may_overflow or small.scheme == "fp8" else ():
        rows = values.rows(start, stop)
        if small.scheme == "fp8" and (rows[:, : weight.columns] & 0x7F == 0x7F).any():
            raise InputError("has FP8 codes that are NaN")
        with np.errstate(over="ignore"):
            if may_overflow and not np.isfinite(dequantize(weight, rows)).all():
                raise InputError(f"has values that overflow {weight.dtype} once '{name}' scales them")
