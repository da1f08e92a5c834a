"""A copy with the last two axes swapped, for the transposes that no product reads in place."""

from kimectl.base.sizes import combine, product
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.ir import ops
from kimectl.plan.launch import Pointer

_TILE, _THREADS = 64, 256


def _kernel(task: Task, target: Target) -> KernelJob:
    (node,) = task.anchors
    x = node.args[0].operand
    *batch, columns, rows = node.shape
    code = KernelSource(
        "transpose",
        "portable/transpose.cuh",
        Element=x.dtype,
        ELEMENT_ALIGNMENT=x.alignment,
        TILE=_TILE,
        VERBATIM=task.value == node and x.dtype is task.output.dtype,
    )
    source = code.parameter("const Element*", Pointer(x.buffer)), code.integer(rows), code.integer(columns)
    call = f"transpose({', '.join(source)}, {code.result(task)}, {add_epilogue(code, task)})"
    blocks = product((*batch, combine("cdiv", rows, _TILE), combine("cdiv", columns, _TILE)))
    return code.finish(call, target, blocks, _THREADS)


TRANSPOSER = fixed_family("transpose", lambda task: task.op is ops.TRANSPOSE, _kernel)
