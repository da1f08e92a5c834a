"""Weights that come quantised, in the compressed-tensors layout. Their codes are taken as they are.

A weight `w` is `w_packed` or `w` itself, with companions whose names start with its own.
"""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import numpy as np

from kimectl.dtypes import Array, DType
from kimectl.errors import InputError
from kimectl.plan.casts import convert
from kimectl.plan.mapped import Stored
from kimectl.plan.small_form import dequantize, join
from kimectl.plan.values import row_chunks
from kimectl.sizes import ceil_div, format_shape
from kimectl.tensors import GROUP_MULTIPLE, Quantization, Weight

PACKED = "_packed"
# Both multiply the codes, whatever the second's name suggests.
SCALES = ("_scale", "_scale_inv")
SUFFIXES = (PACKED, *SCALES, "_shape", "_zero_point", "_g_idx")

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
        codes = np.ascontiguousarray(stored[matrix, row] if stored.ndim == 3 else stored[row]).view(np.uint8)
        if stored.itemsize == 4 and self.small.bits == 8:
            codes ^= 0x80  # packed codes are offset to be unsigned, as our four-bit ones are
        scales = self.scales().reshape(self.grid)[matrix % self.grid[0], row // self.tile[0]]
        across = np.arange(0, self.weight.columns, self.small.group) // self.tile[1]
        return join(codes, convert(scales, self.small.scale_dtype(self.weight.dtype))[:, across])


def keys_of(weight: Weight, key: str, keys: Container[str]) -> list[str]:
    """Those of `keys` that give `weight` under the name `key`; none unless its values are among them."""
    suffixes = ("", *SUFFIXES) if weight.quantization else ("",)
    found = [key + suffix for suffix in suffixes if key + suffix in keys]
    return found if key in found or key + PACKED in found else []


def is_compressed(key: str, tensors: Mapping[str, Stored]) -> bool:
    return key + PACKED in tensors or tensors[key].dtype in _BYTE_SCHEMES


def compressed_values(weight: Weight, key: str, tensors: Mapping[str, Stored]) -> CompressedValues:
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
    grid, tile = _tiling(weight, name, scales.shape)
    _check_plain(weight, key, tensors, tile[1])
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


def _codes(weight: Weight, small: Quantization, key: str, tensors: Mapping[str, Stored]) -> Stored:
    name = key + PACKED if key + PACKED in tensors else key
    codes, shapes = tensors[name], {}
    if name == key:
        shapes = {_BYTE_SCHEMES[codes.dtype]: weight.shape}
    elif codes.dtype is DType.I32:
        shapes = {f"int{bits}": (*weight.shape[:-1], weight.columns * bits // 32) for bits in (4, 8)}
    else:
        raise InputError(f"comes packed in {codes.dtype} as '{name}'; only int4 and int8 packed in i32 load")
    if stated := tensors.get(f"{key}_shape"):
        shape = tuple(stated.load().reshape(-1)[:8].tolist())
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
    weight: Weight, name: str, shape: tuple[int, ...]
) -> tuple[tuple[int, int, int], tuple[int, int]]:
    *stack, rows, columns = weight.shape
    if math.prod(shape) == 1:
        return (1, 1, 1), (rows, columns)
    if shape[: len(stack)] == tuple(stack) and len(shape) <= len(weight.shape):
        down, across = (*shape[len(stack) :], 1, 1)[:2]
        grid = (math.prod(stack), down, across)
        if down == rows and across and columns % across == 0:
            return grid, (1, columns // across)
        if (down, across) == (1, 1):
            return grid, (rows, columns)
        if (down, across) == (ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK)):
            return grid, (_BLOCK, min(_BLOCK, columns))
    raise InputError(
        f"has shape {format_shape(weight.shape)}, and '{name}', of shape {format_shape(shape)}, has a scale "
        f"neither for the tensor nor for each row, each group of a row or each {_BLOCK}x{_BLOCK} block"
    )


def _check_plain(weight: Weight, key: str, tensors: Mapping[str, Stored], width: int) -> None:
    """Some symmetric checkpoints store zero points and orders that change nothing."""
    advice = "; use a symmetric checkpoint without reordering, or the unquantised weights"
    if (zeros := tensors.get(f"{key}_zero_point")) and (zeros.dtype is DType.I32 or zeros.load().any()):
        raise InputError(f"is quantised asymmetrically: it has '{key}_zero_point'{advice}")
    if stored := tensors.get(f"{key}_g_idx"):
        order = stored.load()
        if not ((order == -1).all() or np.array_equal(order, np.arange(weight.columns) // width)):
            raise InputError(f"is quantised with activation reordering: it has '{key}_g_idx'{advice}")


def _check_finite(values: CompressedValues, name: str) -> None:
    weight, small = values.weight, values.small
    scale_dtype = small.scale_dtype(weight.dtype)
    largest = float(np.abs(convert(values.scales(), scale_dtype).astype(np.float32)).max(initial=0))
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
