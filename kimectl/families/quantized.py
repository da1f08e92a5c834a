"""A quantised weight on any GPU: the kernel that packs it, and the family that expands it to dense."""

from dataclasses import replace

from kimectl.families.blocks import Blocks
from kimectl.families.entry import Entry
from kimectl.families.pointwise import pointwise_recipe
from kimectl.families.task import ALIGNMENT, Dims, Family, Recipe, Settings, Stored, Task
from kimectl.plan import transfer
from kimectl.plan.recipes import Pointer
from kimectl.sizes import combine, evaluate, product
from kimectl.targets import Target
from kimectl.tensors import GROUP_MULTIPLE

DEQUANTIZE = "dequantize"
_THREADS = 256


def blocks_of(weight: Stored) -> Blocks:
    assert weight.quantization
    return Blocks(weight.quantization, weight.dtype)


def blocks_argument(entry: Entry, weight: Stored) -> str:
    return f"Blocks{{{entry.parameter('u8*', Pointer(weight.name))}, {entry.integer(weight.rows)}}}"


def quantized_pack_recipe(weight: Stored, target: Target) -> Recipe:
    blocks = blocks_of(weight)
    small = blocks.quantization
    # Four threads for each span of a group, within one warp.
    team = 4 * max(spans for spans in (1, 2, 4, 8) if spans * GROUP_MULTIPLE <= small.group)
    entry = Entry(
        "quantize",
        "portable/quantize.cuh",
        Element=weight.dtype,
        DTYPE=transfer.DTYPE_CODES[weight.dtype],
        SMALL_FORM=transfer.SMALL_FORM,
        GROUP=small.group,
        TEAM=team,
        LARGEST_CODE=small.largest,
        CEILING=small.ceiling(weight.dtype),
        **blocks.constants,
    )
    arguments = (
        entry.parameter("void*", Pointer(transfer.LOGICAL)),
        entry.integer(transfer.DTYPE),
        entry.integer(transfer.ROW_STRIDE, "i64"),
        entry.integer(transfer.COLUMN_STRIDE, "i64"),
        blocks_argument(entry, weight),
        *map(entry.integer, (weight.columns, transfer.FIRST, transfer.COUNT, transfer.CHECK)),
        entry.parameter("int*", Pointer(transfer.FLAG)),
    )
    threads = product((evaluate(weight.columns, {}) // small.group * team, transfer.COUNT))
    call = f"transfer({', '.join(arguments)})"
    recipe = entry.finish(call, target, combine("cdiv", threads, _THREADS), _THREADS)
    return replace(recipe, launch=replace(recipe.launch, overlap=False))


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    return [(0.0, {})] if task.op == DEQUANTIZE else []


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    weight = task.operands[task.anchors[0].args[0].name]
    entry = Entry(DEQUANTIZE, "portable/dequantize.cuh", Element=weight.dtype, **blocks_of(weight).constants)
    anchor = f"Dequantized{{{blocks_argument(entry, weight)}}}"
    return pointwise_recipe(entry, task, target, ALIGNMENT, anchor)


EXPAND = Family(DEQUANTIZE, _candidates, _recipe)
