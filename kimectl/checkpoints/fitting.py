"""The rules by which an ordinary tensor gives a weight its values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape
from kimectl.base.tensors import Weight
from kimectl.checkpoints.compressed import SCALES
from kimectl.tensorio.casts import Census, bands
from kimectl.tensorio.mapped import LazyTensor
from kimectl.tensorio.values import ArrayValues, QuantizedValues, Values


def fitted_values(weight: Weight, stored: LazyTensor) -> Values:
    """Every element is checked now, and converted when it is read."""
    plain = replace(weight, transpose=weight.transpose and not stored.logical)
    check_tensor(plain, stored.shape, stored.dtype)
    source = stored.dtype
    assert isinstance(source, DType)
    flags = stored.load().flags  # an archive's member is verified when it is first loaded
    is_column_major = len(stored.shape) == 2 and flags.f_contiguous and not flags.c_contiguous

    def spread() -> Array:
        return np.broadcast_to(stored.load().squeeze(), _squeezed(weight.shape)).reshape(weight.shape)

    load = stored.load if stored.shape == plain.stored_shape else spread
    values = ArrayValues(replace(weight, quantization=None), load, plain.transpose)
    if is_column_major and load is not spread:  # a file is read far faster along its own rows
        values = replace(values, load=lambda: stored.load().T, transposed=not plain.transpose)
    if source.is_float and weight.bytes:
        check_census(weight, source, bands(source, weight.dtype).count(values.blocks()))
    return QuantizedValues(weight, values) if weight.quantization else values


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(extent for extent in shape if extent != 1)


def _spreads(weight: Weight, shape: Sequence[int]) -> bool:
    """Checkpoints store scales as [N, 1], or as one number for a whole tensor."""
    is_scale = not weight.transpose and any(name.endswith(SCALES) for name in (weight.name, weight.source))
    return is_scale and (math.prod(shape) == 1 or _squeezed(shape) == _squeezed(weight.shape))


def check_tensor(weight: Weight, shape: Sequence[int], dtype: DType | str) -> None:
    """Refuses a tensor that cannot give the weight its values. A `str` names a type that kimectl lacks."""
    if tuple(shape) != (wanted := weight.stored_shape) and not _spreads(weight, shape):
        hint = ""
        if weight.aliases:
            hint = f"; it is also '{weight.aliases[0]}', and under either name takes the checkpoint's shape"
        elif len(wanted) == 2 and tuple(shape) == wanted[::-1]:
            change = "drop `transpose: true` from" if weight.transpose else "add `transpose: true` to"
            hint = f"; its transpose would fit: transpose it, or {change} the weight in the spec"
        raise InputError(
            f"{label(weight)} needs shape {format_shape(wanted)}, not {format_shape(shape)}{hint}"
        )
    if weight.quantization and isinstance(dtype, DType) and dtype.bytes == 1:
        raise InputError(
            f"{label(weight)} is quantised from floats of 16 bits or more; "
            f"{dtype} values load only as int8 or e4m3 codes beside '{weight.source}_scale'"
        )
    if dtype != weight.dtype and not (isinstance(dtype, DType) and dtype.is_float and weight.dtype.is_float):
        raise InputError(f"{label(weight)} is {weight.dtype}, and {dtype} values are not converted to that")


def check_census(weight: Weight, source: DType, found: Census) -> None:
    """Refuses values that are NaN, or that becoming the weight's would spoil."""
    advice = "rescale them, or give the weight a wider dtype"
    if weight.quantization and (found.nan or found.infinite):
        raise InputError(f"{label(weight)} has NaN or infinite values, which cannot be quantised")
    if found.nan:
        raise InputError(f"{label(weight)} has NaN in {found.nan:,} of its values; did its training diverge?")
    if found.infinite and weight.dtype is DType.E4M3:
        raise InputError(f"{label(weight)} has infinite values, which are NaN as {weight.dtype}")
    if found.overflowing:
        raise InputError(
            f"{label(weight)} has {source} values that overflow {weight.dtype}, whose largest is "
            f"{weight.dtype.largest:g}; {advice}"
        )
    if found.vanishing > found.surviving:
        raise InputError(
            f"{label(weight)} has {source} values too small for {weight.dtype}: {found.vanishing:,} of the "
            f"{found.vanishing + found.surviving:,} that are not zero would become zero; {advice}, "
            "or set them to zero if they do not matter"
        )


def label(weight: Weight) -> str:
    return f"the weight '{weight.name}'" + (
        f" (from '{weight.source}')" if weight.source != weight.name else ""
    )
