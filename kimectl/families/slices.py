"""Lines whose every element is a short sum: a mean, or a weight gradient from its parts."""

import math

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, ceil_div, combine, evaluate, fixed, product, round_up
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import KernelJob, Task
from kimectl.families.window import filter_columns
from kimectl.ir.operand import ACCESS_BYTES, ALIGNMENT, Operand
from kimectl.plan.launch import Pointer

_IN_FLIGHT = 8  # loads of a thread
_MOST_THREADS, _MOST_SLICES = 512, 64
_NARROW_PLACES, _MOST_NARROW_SLICES = 2, 512  # two runs fill a sector
_MOST_VECTOR_TAPS = 128
_LONGEST_F32_SLICE = 1024


def mean_kernel(task: Task, target: Target) -> KernelJob:
    (node,) = task.anchors
    x, first, last = node.args[0].operand, node.axes[0], node.axes[-1] + 1
    count, inner = evaluate(product(x.shape[first:last]), {}), product(x.shape[last:])
    run = math.gcd(inner, ALIGNMENT, ACCESS_BYTES // x.dtype.bytes) if isinstance(inner, int) else 1
    code = KernelSource(node.op.name, "portable/slices.cuh", TERMS_ADJOIN=inner == 1)
    if count > _MOST_SLICES * _IN_FLIGHT and run * x.dtype.bytes == ACCESS_BYTES:
        # Few long sums, as over an image's pixels, keep the GPU busy only if each block has few of them.
        wide = task.real is DType.F64 or count > _MOST_NARROW_SLICES * _LONGEST_F32_SLICE
        slices = min(ceil_div(count, _IN_FLIGHT), _MOST_NARROW_SLICES // (2 if wide else 1))
        return _finish(code, task, target, "Mean", x, count, inner, run, _NARROW_PLACES, slices)
    return _finish(code, task, target, "Mean", x, count, inner, run, 8)


def sum_parts_kernel(task: Task, target: Target) -> KernelJob:
    (node,) = task.anchors
    parts = node.args[0].operand
    count, filters, columns = map(fixed, parts.shape)
    channels, taps = fixed(node.shape[1]), math.prod(map(fixed, node.shape[2:]))
    run = 1 if node.window or taps > _MOST_VECTOR_TAPS else math.gcd(channels, 4)
    code = KernelSource(node.op.name, "portable/slices.cuh", TERMS_ADJOIN=False)
    code.declarations.append(filter_columns(node.shape, node.window, columns))
    # A block takes all taps of its channels, and of enough of them to read whole lines if it can.
    places = 32 if run == 1 else taps * (8 if taps <= 32 else 2)
    return _finish(code, task, target, "Parts<Columns>", parts, count, filters * columns, run, places)


def _finish(
    code: KernelSource,
    task: Task,
    target: Target,
    kind: str,
    terms: Operand,
    count: int,
    pitch: Size,
    run: int,
    place_step: int,
    slices: int | None = None,
) -> KernelJob:
    """The order of the sum depends on no bucketed size."""
    slices = slices or min(ceil_div(count, _IN_FLIGHT), _MOST_THREADS // place_step, _MOST_SLICES)
    places = place_step * max(1, (128 if slices > 1 else 256) // (slices * place_step))
    code.define(
        Element=terms.dtype,
        Sum=DType.F64 if count > slices * _LONGEST_F32_SLICE else task.real,
        RUN=run,
        SLICES=slices,
        PLACES=places,
        DENSE=task.output.layout == "dense",
    )
    code.declarations.append(f"constexpr i64 COUNT = {count};")
    members = f"{code.parameter('const Element*', Pointer(terms.buffer))}, {code.integer(pitch, 'i64')}"
    call = f"sum_slices({kind}{{{members}}}, {code.result(task, live=True)}, {add_epilogue(code, task)})"
    blocks = combine("cdiv", product(task.output.shape), places * run)
    return code.finish(call, target, blocks, round_up(slices * places, 32))
