"""The poolings of packed sequences, with the elementwise work after them."""

from kimectl.base.sizes import combine
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import Formula, add_epilogue, add_formula
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import KernelJob, Task
from kimectl.ir import ops
from kimectl.ir.operand import ALIGNMENT
from kimectl.plan.launch import Pointer

# In the order of kernels/portable/pooling.cuh.
POOLINGS = (ops.POOL_SUM, ops.POOL_MEAN, ops.POOL_MAX, ops.FIRST, ops.LAST)
_THREADS, _LANES = 128, 8


def pooling_kernel(task: Task, target: Target) -> KernelJob:
    (anchor,), output = task.anchors, task.output
    x, ends = anchor.args
    lanes, run = (
        _THREADS if anchor.op in (ops.FIRST, ops.LAST) else _LANES,
        1 if output.columns == 1 else ALIGNMENT,
    )
    code = KernelSource(
        anchor.op.name, "portable/pooling.cuh", POOLING=POOLINGS.index(anchor.op), LANES=lanes, RUN=run
    )
    arguments = (
        code.result(task, live=True),
        add_formula(code, "Prologue", Formula(x, x.shape)),
        add_epilogue(code, task),
        code.parameter("const i32*", Pointer(ends.name)),
        code.live(task, x.shape[0]),
        code.faults(),
    )
    blocks = combine("*", output.rows, combine("cdiv", output.columns, lanes * run))
    return code.finish(f"pool({', '.join(arguments)})", target, blocks, _THREADS)
