"""The family of lines that only move memory: elementwise ones, poolings and copies."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import combine
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.copies import channels_last_recipe, repack_filter_recipe, space_to_depth_recipe
from kimectl.families.slices import mean_recipe, sum_parts_recipe
from kimectl.families.stored import ALIGNMENT
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.families.window import PAD_CHANNELS, REPACK_FILTER, SPACE_TO_DEPTH, SUM_PARTS, geometry
from kimectl.ops.node import CHANNELS_LAST, TENSOR
from kimectl.plan.launch import Pointer

_THREADS = 256


def pointwise_recipe(entry: KernelSource, task: Task, target: Target, run: int, anchor: str) -> KernelJob:
    """`entry` includes portable/pointwise.cuh, and `anchor` is an instance of one of its anchors."""
    entry.define(RUN=run)
    call = f"pointwise({entry.result(task)}, {add_epilogue(entry, task)}, {anchor})"
    runs = combine("*", task.output.rows, combine("cdiv", task.output.columns, run))
    return entry.finish(call, target, combine("cdiv", runs, _THREADS), _THREADS)


def _run(task: Task) -> int:
    return 1 if task.output.columns == 1 else ALIGNMENT


def _elementwise_recipe(task: Task, target: Target) -> KernelJob:
    value, output = task.value, task.output
    if output.layout == "padded" and value.op == TENSOR and value.dtype is output.dtype is DType.E5M2:
        # An operand's copy moves bytes: rounding would saturate an infinity.
        source, output = (replace(each, dtype=DType.U8) for each in (task.operands[value.name], output))
        task = replace(task, value=source.node, output=output, operands={source.name: source})
    entry = KernelSource("pointwise", "portable/pointwise.cuh")
    given = [each for each in task.operands.values() if each.role == "input" and each.shape == output.shape]
    pointers = ", ".join(entry.parameter(f"const {each.dtype}*", Pointer(each.name)) for each in given)
    anchor = f"Elementwise<{', '.join(str(each.dtype) for each in given)}>{{{pointers}}}"
    return pointwise_recipe(entry, task, target, _run(task), anchor)


def _max_pool_recipe(task: Task, target: Target) -> KernelJob:
    (node,) = task.anchors
    x, shape = task.operands[node.args[0].name], geometry(node)
    entry = KernelSource(
        node.op, "portable/max_pool.cuh", Element=x.dtype, CHANNELS=shape.channels, ALIGNMENT=x.alignment
    )
    entry.declarations.append(shape.declaration)
    data = entry.parameter("const Element*", Pointer(x.name))
    return pointwise_recipe(entry, task, target, _run(task), f"MaxPool{{{data}}}")


_RECIPES: Mapping[str, Callable[[Task, Target], KernelJob]] = {
    "": _elementwise_recipe,
    "max_pool2d": _max_pool_recipe,
    "mean": mean_recipe,
    CHANNELS_LAST: channels_last_recipe,
    SPACE_TO_DEPTH: space_to_depth_recipe,
    PAD_CHANNELS: space_to_depth_recipe,
    REPACK_FILTER: repack_filter_recipe,
    SUM_PARTS: sum_parts_recipe,
}


def _recipe(task: Task, target: Target) -> KernelJob:
    return _RECIPES[task.op](task, target)


POINTWISE = fixed_family("pointwise", lambda task: task.op in _RECIPES, _recipe)
