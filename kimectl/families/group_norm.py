"""The two launches that find the statistics of a `group_norm`."""

import math

from kimectl.base.sizes import ceil_div, combine, fixed, product
from kimectl.base.targets import Target
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import KernelJob, Task
from kimectl.ir.operand import ALIGNMENT
from kimectl.ir.ops.groups import PART_PIXELS
from kimectl.plan.launch import Pointer

_MOST_LANES = 8
_LEAST_THREADS, _MOST_THREADS = 128, 512


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def group_parts_kernel(task: Task, target: Target) -> KernelJob:
    x, (batch, parts, _, channels) = task.value.args[0].operand, task.output.shape
    runs = ceil_div(fixed(channels), ALIGNMENT)
    lanes = min(_power_of_two(runs), _MOST_LANES)
    code = KernelSource(
        "group_parts",
        "portable/group_parts.cuh",
        Element=x.dtype,
        ALIGNMENT=x.alignment,
        PIXELS=math.prod(map(fixed, x.shape[1:-1])),
        CHANNELS=fixed(channels),
        LANES=lanes,
        RUN=ALIGNMENT,
    )
    call = (
        f"group_parts({code.parameter('const Element*', Pointer(x.buffer))}, {code.result(task, live=True)})"
    )
    return code.finish(call, target, product((batch, parts, ceil_div(runs, lanes))), PART_PIXELS)


def group_statistics_kernel(task: Task, target: Target) -> KernelJob:
    (parts, eps), groups = task.value.args, task.value.options
    batch, count, _, channels = parts.shape
    terms = fixed(count) * fixed(channels) // groups.count
    row_threads = min(_power_of_two(ceil_div(terms, 2)), _MOST_THREADS)
    threads = max(row_threads, _LEAST_THREADS)
    code = KernelSource(
        "group_statistics",
        "portable/group_statistics.cuh",
        Element=parts.dtype,
        PIXELS=groups.pixels,
        PART_PIXELS=PART_PIXELS,
        CHANNELS=fixed(channels),
        GROUPS=groups.count,
        ROW_THREADS=row_threads,
        EPSILON=float(eps.value),
    )
    given = f"{code.parameter('const Element*', Pointer(parts.name))}, {code.result(task, live=True)}"
    blocks = combine("cdiv", combine("*", batch, groups.count), threads // row_threads)
    return code.finish(f"group_statistics({given})", target, blocks, threads)
