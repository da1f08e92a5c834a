"""The two launches that route tokens to experts. Each stores those of its results that its task has."""

import math

from kimectl.base.dtypes import DType
from kimectl.base.sizes import MULTIPROCESSORS, combine, fixed
from kimectl.base.targets import Target
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.task import Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.node import Op
from kimectl.ir.operand import ACCESS_BYTES

_CHOOSING_THREADS, _SORTING_THREADS = 128, 512


def _result(code: KernelSource, task: Task, op: Op, default: DType) -> str:
    for part in task.parts:
        if part.value.op is op:
            return code.parameter(f"{part.output.dtype}*", pointer(part.output))
    return f"static_cast<{default}*>(nullptr)"


def _choosing_kernel(task: Task, target: Target) -> KernelJob:
    scores, mixture = task.value.args[0].operand, task.value.options
    wide = task.exact or DType.F64 in (each.dtype for each in (scores, *task.outputs))
    code = KernelSource(
        "choose_experts",
        "portable/choose_experts.cuh",
        Real=DType.F64 if wide else DType.F32,
        Element=scores.dtype,
        EXPERTS=mixture.experts,
        TOP_K=mixture.top_k,
        NORMALIZE=mixture.normalize,
    )
    arguments = (
        _result(code, task, ops.TOP_EXPERTS, DType.I32),
        _result(code, task, ops.TOP_WEIGHTS, DType.F32),
        code.live(task, scores.rows),
        code.parameter("const Element*", pointer(scores)),
    )
    blocks = combine("cdiv", scores.rows, _CHOOSING_THREADS // 32)
    return code.finish(f"choose_experts({', '.join(arguments)})", target, blocks, _CHOOSING_THREADS)


def _sorting_kernel(task: Task, target: Target) -> KernelJob:
    chosen, mixture = task.value.args[0].operand, task.value.options
    x = next((value.args[1].operand for value in task.values if value.op is ops.SORTED_ROWS), chosen)
    code = KernelSource(
        "sort_by_expert",
        "portable/sort_by_expert.cuh",
        EXPERTS=mixture.experts,
        TOP_K=mixture.top_k,
        Element=x.dtype,
        COLUMNS=fixed(x.columns),
        RUN=math.gcd(fixed(x.columns), ACCESS_BYTES // x.dtype.bytes),
    )
    arguments = (
        *(_result(code, task, op, DType.I32) for op in (ops.EXPERT_ENDS, ops.SORTED_PLACES)),
        _result(code, task, ops.SORTED_ROWS, x.dtype),
        code.live(task, chosen.rows),
        *(code.parameter(f"const {each.dtype}*", pointer(each)) for each in (chosen, x)),
    )
    blocks = combine("min", combine("max", combine("*", chosen.rows, mixture.top_k), 1), MULTIPROCESSORS)
    return code.finish(f"sort_by_expert({', '.join(arguments)})", target, blocks, _SORTING_THREADS)


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    return (_choosing_kernel if isinstance(task.op, ops.Choosing) else _sorting_kernel)(task, target)


ROUTING = Family(
    "routing", lambda task, dims, target: [(0.0, {})] if isinstance(task.op, ops.Routing) else [], _kernel
)
