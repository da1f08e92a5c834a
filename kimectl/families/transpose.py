"""A copy with the last two axes swapped, for the transposes that no product reads in place."""

from kimectl.families.entry import Entry
from kimectl.families.formula import add_epilogue
from kimectl.families.task import Recipe, Task, fixed_family
from kimectl.ops.node import TRANSPOSE
from kimectl.plan.recipes import Pointer
from kimectl.sizes import combine, product
from kimectl.targets import Target

_TILE, _THREADS = 64, 256


def _recipe(task: Task, target: Target) -> Recipe:
    (node,) = task.anchors
    x = task.operands[node.args[0].name]
    *batch, columns, rows = node.shape
    entry = Entry(
        "transpose",
        "portable/transpose.cuh",
        Element=x.dtype,
        ELEMENT_ALIGNMENT=x.alignment,
        TILE=_TILE,
        VERBATIM=task.value == node and x.dtype is task.output.dtype,
    )
    source = entry.parameter("const Element*", Pointer(x.name)), entry.integer(rows), entry.integer(columns)
    call = f"transpose({', '.join(source)}, {entry.result(task)}, {add_epilogue(entry, task)})"
    blocks = product((*batch, combine("cdiv", rows, _TILE), combine("cdiv", columns, _TILE)))
    return entry.finish(call, target, blocks, _THREADS)


TRANSPOSER = fixed_family("transpose", lambda task: task.op == TRANSPOSE, _recipe)
