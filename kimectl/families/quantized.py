"""A quantised weight as a kernel's argument, and the family that expands it to dense on any GPU."""

from kimectl.base.targets import Target
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.pointwise import pointwise_kernel
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.ir import ops
from kimectl.ir.operand import ALIGNMENT, Operand
from kimectl.plan.launch import Pointer


def blocks_argument(code: KernelSource, weight: Operand) -> str:
    return f"Blocks{{{code.parameter('u8*', Pointer(weight.buffer))}, {code.integer(weight.rows)}}}"


def _kernel(task: Task, target: Target) -> KernelJob:
    weight, *ids = (each.operand for each in task.anchors[0].args)
    code = KernelSource(
        "dequantize", "portable/dequantize.cuh", Element=weight.dtype, **weight.blocks.constants
    )
    anchor = f"Dequantized{{{blocks_argument(code, weight)}}}"
    if ids:
        given = code.parameter(f"const {ids[0].dtype}*", pointer(ids[0]))
        code.include("portable/picked_rows.cuh")
        anchor = f"PickedRows<{ids[0].dtype}>{{{anchor}, {given}, {code.faults()}}}"
    return pointwise_kernel(code, task, target, ALIGNMENT, anchor)


EXPAND = fixed_family("dequantize", lambda task: task.op is ops.DEQUANTIZE, _kernel)
