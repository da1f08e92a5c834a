"""Kernels in which each thread computes its elements alone: elementwise lines, copies and poolings."""

from kimectl.families.entry import Entry
from kimectl.families.formula import add_epilogue
from kimectl.families.task import ALIGNMENT, Dims, Family, Recipe, Settings, Task
from kimectl.families.window import PATCHES, geometry
from kimectl.plan.recipes import Pointer
from kimectl.sizes import combine, product
from kimectl.targets import Target

_THREADS = 256
_GATHERS = ("max_pool2d", PATCHES, "mean", "channels_last")


def pointwise_recipe(entry: Entry, task: Task, target: Target, run: int, anchor: str) -> Recipe:
    """`entry` includes portable/pointwise.cuh, and `anchor` is an instance of one of its anchors."""
    entry.define(RUN=run)
    call = f"pointwise({entry.result(task)}, {add_epilogue(entry, task)}, {anchor})"
    runs = combine("*", task.output.rows, combine("cdiv", task.output.columns, run))
    return entry.finish(call, target, combine("cdiv", runs, _THREADS), _THREADS)


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    return [(0.0, {})] if not task.anchors or task.op in _GATHERS else []


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    run = 1 if task.output.columns == 1 else ALIGNMENT
    if not task.anchors:
        return pointwise_recipe(Entry("pointwise", "portable/pointwise.cuh"), task, target, run, "NoAnchor{}")
    (node,) = task.anchors
    x = task.operands[node.args[0].name]
    entry = Entry(node.op, "portable/gather.cuh", Element=x.dtype)
    data = entry.parameter("const Element*", Pointer(x.name))
    if node.window:
        entry.declarations.append(geometry(node).declaration)
        kind = (
            f"Patches<Image, {x.columns}>"
            if node.op == PATCHES
            else f"MaxPool<Image, {x.columns}, {x.alignment}>"
        )
        return pointwise_recipe(entry, task, target, run, f"{kind}{{{data}}}")
    if node.op == "mean":
        first, last = node.axes[0], node.axes[-1] + 1
        sizes = (product(x.shape[first:last]), product(x.shape[last:]), task.output.columns)
        anchor = f"Mean{{{data}, {', '.join(entry.integer(size, 'i64') for size in sizes)}}}"
    else:
        channels, pixels = (entry.integer(size, "u32") for size in (x.shape[1], product(x.shape[2:])))
        anchor = f"ChannelsLast{{{data}, {channels}, {pixels}}}"
    return pointwise_recipe(entry, task, target, 1, anchor)


POINTWISE = Family("pointwise", _candidates, _recipe)
