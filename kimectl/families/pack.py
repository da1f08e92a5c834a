"""The kernels that move a weight into and out of its layout on the device."""

import math
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, evaluate, product
from kimectl.base.targets import Target
from kimectl.base.tensors import GROUP_MULTIPLE, LOSSLESS
from kimectl.families.codegen.source import KernelSource
from kimectl.families.quantized import blocks_argument
from kimectl.families.task import KernelJob
from kimectl.ir.operand import ACCESS_BYTES, Operand
from kimectl.plan import wire
from kimectl.plan.launch import Integer, Launch, Pointer

_THREADS = 256
_LOSSLESS_TEAM = 16  # the threads that share a group
_UNPACK = 2  # the kernel's mode after PACK and CHECK


def _overflow_at(dtype: DType) -> float:
    """The least magnitude that rounds past the type's largest number: half a step above it."""
    half_step = dtype.roundoff * 2.0 ** (math.frexp(dtype.largest)[1] - 1)
    return dtype.largest if dtype is DType.F64 else dtype.largest + half_step


def _layout(weight: Operand, run: int) -> tuple[str, tuple[Size, ...], Size]:
    """The device function, its sizes, and its threads."""
    shape, runs = weight.shape, combine("cdiv", weight.pitch, run)
    if weight.layout not in ("tiled", "filter") or len(shape) == 2:
        return "pack", (weight.rows, weight.columns, weight.pitch), combine("*", wire.COUNT, runs)
    channels, taps = (shape[1], product(shape[2:])) if weight.layout == "filter" else (weight.columns, 1)
    filters = combine("+", combine("cdiv", wire.COUNT, product(shape[1:-1])), 1)
    return "pack_filter", (shape[0], channels, taps, shape[-1]), combine("*", filters, runs)


def _logical(code: KernelSource) -> str:
    arguments = (
        code.parameter("void*", Pointer(wire.LOGICAL)),
        code.integer(wire.DTYPE),
        code.integer(wire.ROW_STRIDE, "i64"),
        code.integer(wire.COLUMN_STRIDE, "i64"),
    )
    return ", ".join(arguments)


def _finish(
    code: KernelSource, start: str, sizes: tuple[Size, ...], threads: Size, target: Target
) -> KernelJob:
    """`start` is the call up to the weight. Its `sizes` follow, and then which rows to move."""
    rest = ", ".join(map(code.integer, (*sizes, wire.FIRST, wire.COUNT, wire.CHECK)))
    call = f"{start}, {rest}, {code.parameter('int*', Pointer(wire.FLAG))})"
    job = code.finish(call, target, combine("cdiv", threads, _THREADS), _THREADS)
    return replace(job, launch=replace(job.launch, overlap=False))


def _quantizing_kernel(weight: Operand, target: Target) -> KernelJob:
    blocks = weight.blocks
    small = blocks.quantization
    # Four threads for each span of a group, within one warp.
    team = 4 * max(spans for spans in (1, 2, 4, 8) if spans * GROUP_MULTIPLE <= small.group)
    code = KernelSource(
        "quantize",
        "portable/quantize.cuh",
        Element=weight.dtype,
        DTYPE=wire.DTYPE_CODES[weight.dtype],
        SMALL_FORM=wire.SMALL_FORM,
        GROUP=small.group,
        TEAM=team,
        LARGEST_CODE=small.largest,
        CEILING=small.ceiling(weight.dtype),
        **blocks.constants,
    )
    start = f"transfer({_logical(code)}, {blocks_argument(code, weight)}"
    threads = product((evaluate(weight.columns, {}) // small.group * team, wire.COUNT))
    return _finish(code, start, (weight.columns,), threads, target)


def _lossless_kernel(weight: Operand, target: Target) -> KernelJob:
    code = KernelSource("pack_lossless", "portable/pack_lossless.cuh", DTYPE=wire.DTYPE_CODES[weight.dtype])
    start = f"lossless::transfer({_logical(code)}, {blocks_argument(code, weight)}"
    threads = product((combine("cdiv", weight.columns, LOSSLESS.group), _LOSSLESS_TEAM, wire.COUNT))
    return _finish(code, start, (weight.columns,), threads, target)


def pack_kernel(weight: Operand, target: Target) -> KernelJob:
    if weight.is_lossless:
        return _lossless_kernel(weight, target)
    if weight.quantization:
        return _quantizing_kernel(weight, target)
    run = ACCESS_BYTES // weight.dtype.bytes
    code = KernelSource(
        "pack",
        "portable/pack.cuh",
        Element=weight.dtype,
        DTYPE=wire.DTYPE_CODES[weight.dtype],
        OVERFLOW_AT=_overflow_at(weight.dtype),
        RUN=run,
        BLOCK=weight.tile_columns,
        TILED=weight.is_packed,
    )
    function, layout, threads = _layout(weight, run)
    start = f"{function}(Logical{{{_logical(code)}}}, {code.parameter('Element*', Pointer(weight.buffer))}"
    return _finish(code, start, layout, threads, target)


def unpack_launch(pack: Launch) -> Launch:
    mode = Integer(wire.CHECK)
    return replace(
        pack, arguments=tuple(Integer(_UNPACK) if each == mode else each for each in pack.arguments)
    )
