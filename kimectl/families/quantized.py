"""A quantised weight as a kernel's argument, and the family that expands it to dense on any GPU."""

from kimectl.base.targets import Target
from kimectl.families.blocks import Blocks
from kimectl.families.codegen.source import KernelSource
from kimectl.families.pointwise import pointwise_recipe
from kimectl.families.stored import ALIGNMENT, Stored
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.plan.launch import Pointer

DEQUANTIZE = "dequantize"


def blocks_of(weight: Stored) -> Blocks:
    assert weight.quantization
    return Blocks(weight.quantization, weight.dtype)


def blocks_argument(entry: KernelSource, weight: Stored) -> str:
    return f"Blocks{{{entry.parameter('u8*', Pointer(weight.name))}, {entry.integer(weight.rows)}}}"


def _recipe(task: Task, target: Target) -> KernelJob:
    weight = task.operands[task.anchors[0].args[0].name]
    entry = KernelSource(
        DEQUANTIZE, "portable/dequantize.cuh", Element=weight.dtype, **blocks_of(weight).constants
    )
    anchor = f"Dequantized{{{blocks_argument(entry, weight)}}}"
    return pointwise_recipe(entry, task, target, ALIGNMENT, anchor)


EXPAND = fixed_family(DEQUANTIZE, lambda task: task.op == DEQUANTIZE, _recipe)
