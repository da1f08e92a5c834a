"""Reductions and `softmax` along other axes than the last, and `cumsum`, with the elementwise work around."""

import math

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, evaluate, product
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import Formula, add_epilogue, add_formula
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.ir.operand import ALIGNMENT

_THREADS = 256
_SLICES = tuple(1 << power for power in range(9))
_AT_ONCE = 4  # terms that a thread has in flight
_BUSY_THREADS = 1024  # of a multiprocessor
_INVARIANT_SLICES = 32


def _sizes(node: Node) -> tuple[Size, Size, Size, Size]:
    """Its x as [outer, count, between, columns]. Along the last axis, the last two are 1."""
    shape, first, stop = node.args[0].shape, node.axes[0], node.axes[-1] + 1
    return (
        product(shape[:first]),
        product(shape[first:stop]),
        product(shape[stop:-1]),
        product(shape[stop:][-1:]),
    )


def _run(columns: Size) -> int:
    return 1 if columns == 1 else ALIGNMENT


def _runs(node: Node) -> Size:
    """How many there are in each term."""
    outer, _, between, columns = _sizes(node)
    return product((outer, between, combine("cdiv", columns, _run(columns))))


def _is_along_rows(node: Node) -> bool:
    return node.axes[-1] == len(node.args[0].shape) - 1


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if not isinstance(task.op, ops.Across):
        return []
    (node,), count = task.anchors, _sizes(task.anchors[0])[1]
    wanted = max(evaluate(count, dims) / _AT_ONCE, 1)
    if task.invariant:  # the slices fix the order of the sum
        wanted = min(wanted, _INVARIANT_SLICES) if isinstance(count, int) else _INVARIANT_SLICES
    elif not _is_along_rows(node):
        wanted = min(wanted, _BUSY_THREADS * target.multiprocessors / max(evaluate(_runs(node), dims), 1))
    ranked = sorted((abs(math.log2(slices / wanted)), slices) for slices in _SLICES)
    return [(cost, {"slices": slices}) for cost, slices in ranked[: 1 if task.invariant else 4]]


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    (node,), slices = task.anchors, settings["slices"]
    assert isinstance(node.op, ops.Across)
    (x,), (outer, count, between, columns) = node.args, _sizes(node)
    code = KernelSource(
        node.op.name,
        "portable/across.cuh",
        SLICES=slices,
        RUN=_run(columns),
        AT_ONCE=_AT_ONCE // 2 if task.real is DType.F64 else _AT_ONCE,
        ALONG_ROWS=_is_along_rows(node),
    )
    sizes = [code.result(task), code.live(task, product((outer, between)))]
    sizes += [
        str(size) if isinstance(size, int) else code.integer(size) for size in (count, between, columns)
    ]
    prologue = add_formula(code, "Prologue", Formula(x, x.shape), task=task)
    kind = node.op.name.removesuffix("_across").title().replace("_", "")
    call = f"across<{kind}>({', '.join(sizes)}, {prologue}, {add_epilogue(code, task)})"
    blocks = combine("cdiv", _runs(node), _THREADS // slices)
    return code.finish(
        call, target, blocks if node.op.reduces else combine("*", blocks, combine("min", count, 1)), _THREADS
    )


ACROSS = Family("across", _candidates, _kernel)
