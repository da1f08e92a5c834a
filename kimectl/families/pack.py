"""The kernel that moves a weight into and out of its layout on the device."""

import math
from dataclasses import replace

from kimectl.dtypes import DType
from kimectl.families.entry import Entry
from kimectl.families.quantized import quantized_pack_recipe
from kimectl.families.task import ACCESS_BYTES, Recipe, Stored
from kimectl.plan import transfer
from kimectl.plan.recipes import Integer, Launch, Pointer
from kimectl.sizes import Size, combine, product
from kimectl.targets import Target

_THREADS = 256
_UNPACK = 2  # the kernel's mode after PACK and CHECK


def _overflow_at(dtype: DType) -> float:
    """The least magnitude that rounds past the type's largest number: half a step above it."""
    half_step = dtype.roundoff * 2.0 ** (math.frexp(dtype.largest)[1] - 1)
    return dtype.largest if dtype is DType.F64 else dtype.largest + half_step


def _layout(weight: Stored, run: int) -> tuple[str, tuple[Size, ...], Size]:
    """The device function, its sizes, and its threads."""
    shape, runs = weight.shape, combine("cdiv", weight.pitch, run)
    if weight.layout not in ("tiled", "filter") or len(shape) == 2:
        return "pack", (weight.rows, weight.columns, weight.pitch), combine("*", transfer.COUNT, runs)
    channels, taps = (shape[1], product(shape[2:])) if weight.layout == "filter" else (weight.columns, 1)
    filters = combine("+", combine("cdiv", transfer.COUNT, product(shape[1:-1])), 1)
    return "pack_filter", (shape[0], channels, taps, shape[-1]), combine("*", filters, runs)


def pack_recipe(weight: Stored, target: Target) -> Recipe:
    if weight.quantization:
        return quantized_pack_recipe(weight, target)
    run = ACCESS_BYTES // weight.dtype.bytes
    entry = Entry(
        "pack",
        "portable/pack.cuh",
        Element=weight.dtype,
        DTYPE=transfer.DTYPE_CODES[weight.dtype],
        OVERFLOW_AT=_overflow_at(weight.dtype),
        RUN=run,
        BLOCK=weight.tile_columns,
        TILED=weight.is_packed,
    )
    logical = (
        entry.parameter("void*", Pointer(transfer.LOGICAL)),
        entry.integer(transfer.DTYPE),
        entry.integer(transfer.ROW_STRIDE, "i64"),
        entry.integer(transfer.COLUMN_STRIDE, "i64"),
    )
    function, layout, threads = _layout(weight, run)
    rest = (
        entry.parameter("Element*", Pointer(weight.name)),
        *map(entry.integer, (*layout, transfer.FIRST, transfer.COUNT, transfer.CHECK)),
        entry.parameter("int*", Pointer(transfer.FLAG)),
    )
    call = f"{function}(Logical{{{', '.join(logical)}}}, {', '.join(rest)})"
    recipe = entry.finish(call, target, combine("cdiv", threads, _THREADS), _THREADS)
    return replace(recipe, launch=replace(recipe.launch, overlap=False))


def unpack_launch(pack: Launch) -> Launch:
    mode = Integer(transfer.CHECK)
    return replace(
        pack, arguments=tuple(Integer(_UNPACK) if each == mode else each for each in pack.arguments)
    )
