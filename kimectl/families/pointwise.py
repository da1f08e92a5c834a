"""The family of lines that only move memory: elementwise ones, poolings, resizings and copies."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import combine, fixed
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.copies import channels_last_kernel, repack_filter_kernel, space_to_depth_kernel
from kimectl.families.group_norm import group_parts_kernel, group_statistics_kernel
from kimectl.families.pooling import POOLINGS, pooling_kernel
from kimectl.families.resample import resampling_source
from kimectl.families.slices import mean_kernel, sum_parts_kernel
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.families.window import geometry
from kimectl.ir import ops
from kimectl.ir.node import Op, tensor
from kimectl.ir.operand import ALIGNMENT
from kimectl.plan.launch import Pointer

_THREADS = 256


def pointwise_kernel(code: KernelSource, task: Task, target: Target, run: int, anchor: str) -> KernelJob:
    """`entry` includes portable/pointwise.cuh, and `anchor` is an instance of one of its anchors."""
    code.define(RUN=run)
    call = f"pointwise({code.result(task, live=True)}, {add_epilogue(code, task)}, {anchor})"
    runs = combine("*", task.output.rows, combine("cdiv", task.output.columns, run))
    return code.finish(call, target, combine("cdiv", runs, _THREADS), _THREADS)


def _run(task: Task) -> int:
    return 1 if task.output.columns == 1 else ALIGNMENT


def _elementwise_kernel(task: Task, target: Target) -> KernelJob:
    value, output = task.value, task.output
    if output.layout == "padded" and value.op is ops.TENSOR and value.dtype is output.dtype is DType.E5M2:
        # An operand's copy moves bytes: rounding would saturate an infinity.
        source, output = (replace(each, dtype=DType.U8) for each in (value.operand, output))
        task = replace(task, outputs=(output,), values=(tensor(source),))
    code = KernelSource("pointwise", "portable/pointwise.cuh")
    given = [
        each
        for each in task.operands
        if each.role == "input" and each.shape == output.shape and each.layout == "dense"
    ]
    pointers = ", ".join(code.parameter(f"const {each.dtype}*", Pointer(each.buffer)) for each in given)
    anchor = f"Elementwise<{', '.join(str(each.dtype) for each in given)}>{{{pointers}}}"
    return pointwise_kernel(code, task, target, _run(task), anchor)


def _resampling_kernel(task: Task, target: Target) -> KernelJob:
    code, anchor = resampling_source(task.anchors[0])
    return pointwise_kernel(code, task, target, _run(task), anchor)


def _max_pool_kernel(task: Task, target: Target) -> KernelJob:
    (node,) = task.anchors
    x, shape = node.args[0].operand, geometry(node)
    if len(shape.sizes) > 2 or max(shape.window.dilation) > 1:
        return _resampling_kernel(task, target)
    code = KernelSource(
        node.op.name, "portable/max_pool.cuh", Element=x.dtype, CHANNELS=shape.channels, ALIGNMENT=x.alignment
    )
    code.declarations.append(shape.declaration)
    data = code.parameter("const Element*", Pointer(x.buffer))
    return pointwise_kernel(code, task, target, _run(task), f"MaxPool{{{data}}}")


def _combine_kernel(task: Task, target: Target) -> KernelJob:
    rows, weights, places = given = [each.operand for each in task.anchors[0].args]
    code = KernelSource(
        "combine",
        "portable/combine.cuh",
        Element=rows.dtype,
        Weight=weights.dtype,
        TOP_K=fixed(places.columns),
        COLUMNS=fixed(rows.columns),
        ALIGNMENT=rows.alignment,
    )
    pointers = ", ".join(code.parameter(f"const {each.dtype}*", Pointer(each.buffer)) for each in given)
    return pointwise_kernel(code, task, target, _run(task), f"Combine{{{pointers}}}")


_KERNELS: Mapping[Op | None, Callable[[Task, Target], KernelJob]] = {
    None: _elementwise_kernel,
    **{op: _max_pool_kernel for op in ops.OPS.values() if isinstance(op, ops.MaxPool)},
    **{op: _resampling_kernel for op in ops.OPS.values() if isinstance(op, ops.Resampling)},
    ops.GROUP_PARTS: group_parts_kernel,
    ops.GROUP_STATISTICS: group_statistics_kernel,
    ops.COMBINE: _combine_kernel,
    ops.MEAN: mean_kernel,
    ops.CHANNELS_LAST: channels_last_kernel,
    ops.SPACE_TO_DEPTH: space_to_depth_kernel,
    ops.PAD_CHANNELS: space_to_depth_kernel,
    ops.REPACK_FILTER: repack_filter_kernel,
    ops.SUM_PARTS: sum_parts_kernel,
    **dict.fromkeys(POOLINGS, pooling_kernel),
}


def _kernel(task: Task, target: Target) -> KernelJob:
    return _KERNELS[task.op](task, target)


POINTWISE = fixed_family("pointwise", lambda task: task.op in _KERNELS, _kernel)
