"""Convolutions whose groups are too small to be worth a product, and their gradients."""

import math
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import MULTIPROCESSORS, ceil_div, combine, fixed, product, round_up
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.families.window import NARROW_GROUP, Geometry, geometry
from kimectl.ir import ops
from kimectl.ir.geometry import part_pixels
from kimectl.ir.operand import ACCESS_BYTES
from kimectl.plan.launch import Pointer

_THREADS, _RESIDENT = 256, 2
_SLICE = 64  # channels of a block
_FILTER_BYTES = 40 << 10  # of shared memory
_STRIP_PIXELS, _MOST_STRIP_PIXELS, _LONGEST_SPAN = 4, 8, 64
_MOST_SUMS, _MOST_TAP_RUN = 56, 9  # of a thread, in a weight gradient


@dataclass(frozen=True)
class _Sharing:
    """The constants of kernels/portable/depthwise_groups.cuh, and the length of a strip."""

    read: int
    written: int
    run: int
    width: int
    lanes: int
    slices: int
    pixels: int

    @property
    def step(self) -> int:
        return self.width // ceil_div(self.run, self.written)


def _vectors(groups: int, read: int, written: int, widest: int) -> tuple[int, int]:
    """The longest run of written channels whose read ones come in whole vectors, and the vectors' width."""
    run = math.gcd(groups * written, widest)
    while written % run and (run % written or widest % (run // written * read)):
        run //= 2
    return run, math.gcd(read, widest) if written % run == 0 else run // written * read


def _sharing(task: Task) -> _Sharing | None:
    shape, element = geometry(task.anchors[0]), task.factors[0].dtype
    window, backward = shape.window, isinstance(task.op, ops.DataGradient)
    read, written = shape.group[:: -1 if backward else 1]
    if window.groups == 1 or read > NARROW_GROUP or element.bytes < 2:
        return None
    run, width = _vectors(window.groups, read, written, ACCESS_BYTES // element.bytes)
    runs, lanes = window.groups * written // run, min(_SLICE // run, 32)
    pixels = round_up(_STRIP_PIXELS, window.stride[-1]) if backward else _STRIP_PIXELS
    if task.op is not ops.WGRAD_PARTS:
        lanes = min(lanes, _FILTER_BYTES // (4 * run * read * math.prod(window.taps)))
        span = shape.reach[-1] + pixels * (1 if backward else window.stride[-1])
        if not lanes or pixels > _MOST_STRIP_PIXELS or span > _LONGEST_SPAN:
            return None
    slices = ceil_div(runs, lanes)
    return _Sharing(read, written, run, width, ceil_div(runs, slices), slices, pixels)


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    """It ranks behind `channelwise`, where that has a candidate."""
    if not isinstance(task.op, ops.Convolution) or len(task.outputs) > 1 or task.real is not DType.F32:
        return []
    return [(math.inf, {})] if _sharing(task) else []


def _entry(task: Task, header: str, shape: Geometry, sharing: _Sharing) -> tuple[KernelSource, str]:
    """An entry, and its first two arguments."""
    first, (second,) = task.factors
    code = KernelSource(
        "depthwise",
        header,
        Element=first.dtype,
        GROUPS=shape.window.groups,
        READ=sharing.read,
        WRITTEN=sharing.written,
        RUN=sharing.run,
        WIDTH=sharing.width,
        LANES=sharing.lanes,
    )
    code.declarations.append(shape.declaration)
    return code, ", ".join(code.parameter("const Element*", Pointer(each.buffer)) for each in (first, second))


def _parts_kernel(task: Task, shape: Geometry, sharing: _Sharing, target: Target) -> KernelJob:
    code, operands = _entry(task, "portable/depthwise_parts.cuh", shape, sharing)
    taps, parts, pixels = math.prod(shape.window.taps), fixed(task.output.shape[0]), task.factors[1][0].rows
    most = max(1, min(_MOST_TAP_RUN, _MOST_SUMS // (sharing.step * sharing.run)))
    line = taps if taps <= most else shape.window.taps[-1]
    tap_run = ceil_div(line, ceil_div(line, most))
    code.define(TAP_RUN=tap_run)
    sizes = ", ".join(code.integer(size, "i64") for size in (pixels, part_pixels(pixels, parts)))
    call = f"depthwise_parts({operands}, {sizes}, {code.parameter('f32*', Pointer(task.output.buffer))})"
    blocks = (
        parts * sharing.slices * (sharing.read // sharing.step) * (taps // line) * ceil_div(line, tap_run)
    )
    return code.finish(call, target, blocks, _THREADS, _RESIDENT)


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    shape, sharing = geometry(task.anchors[0]), _sharing(task)
    assert sharing
    if task.op is ops.WGRAD_PARTS:
        return _parts_kernel(task, shape, sharing, target)
    code, operands = _entry(task, "portable/depthwise.cuh", shape, sharing)
    constant = task.factors[1][0].role == "weight"
    code.define(BACKWARD=isinstance(task.op, ops.DataGradient), PIXELS=sharing.pixels, W_CONSTANT=constant)
    call = f"depthwise({operands}, {code.result(task)}, {add_epilogue(code, task)})"
    *lines, width, _ = task.output.shape
    strips = product((*lines, combine("cdiv", width, sharing.pixels)))
    # A block stays for several strips, since it has first to load its filters.
    enough = combine("cdiv", combine("*", MULTIPROCESSORS, _RESIDENT), sharing.slices)
    blocks = combine("min", combine("cdiv", strips, _THREADS // sharing.lanes), enough)
    return code.finish(call, target, combine("*", blocks, sharing.slices), _THREADS, _RESIDENT)


DEPTHWISE = Family("depthwise", _candidates, _kernel)
