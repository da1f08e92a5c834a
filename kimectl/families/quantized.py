"""A quantised weight as a kernel's argument, and the family that expands it to dense on any GPU."""

from kimectl.base.targets import Target
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.pointwise import pointwise_kernel
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.ir import ops
from kimectl.ir.operand import ALIGNMENT, Operand
from kimectl.plan.launch import Pointer


def blocks_argument(code: KernelSource, weight: Operand) -> str:
    kind = "lossless::Weight" if weight.is_lossless else "Blocks"
    return f"{kind}{{{code.parameter('u8*', Pointer(weight.buffer))}, {code.integer(weight.rows)}}}"


def _kernel(task: Task, target: Target) -> KernelJob:
    weight, *ids = (each.operand for each in task.anchors[0].args)
    header, kind = ("expand_lossless", "Expanded") if weight.is_lossless else ("dequantize", "Dequantized")
    code = KernelSource(
        "dequantize", f"portable/{header}.cuh", Element=weight.dtype, **weight.blocks.constants
    )
    anchor = f"{kind}{{{blocks_argument(code, weight)}}}"
    if ids:
        given = code.parameter(f"const {ids[0].dtype}*", pointer(ids[0]))
        code.include("portable/picked_rows.cuh")
        anchor = f"PickedRows<{kind}, {ids[0].dtype}>{{{anchor}, {given}, {code.faults()}}}"
    return pointwise_kernel(code, task, target, ALIGNMENT, anchor)


EXPAND = fixed_family("dequantize", lambda task: task.op is ops.DEQUANTIZE, _kernel)
