"""Convolutions and their gradients on the ordinary cores: the reference, and the last resort."""

import math

from kimectl.base.sizes import Size, combine, fixed, product
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.families.window import geometry, image_strides
from kimectl.ir import ops
from kimectl.ir.geometry import part_pixels
from kimectl.plan.launch import Pointer

_THREADS, _TILE_ELEMENTS = 256, 4096


def _kernel(task: Task, target: Target) -> KernelJob:
    first, (second,) = task.factors
    shape, output = geometry(task.anchors[0]), task.output
    groups = shape.window.groups
    code = KernelSource(
        "direct",
        "portable/direct.cuh",
        Element=first.dtype,
        # An image's channels may be padded past its filter's.
        GROUP_CHANNELS=shape.channels // groups if task.op is ops.WGRAD_PARTS else fixed(second.shape[1]),
        FILTERS=shape.filters,
        GROUPS=groups,
        TILED=second.layout == "filter",
    )
    line, pixel = image_strides(first)[-2:]
    code.declarations += [shape.declaration, f"constexpr i64 LINE_PITCH = {line}, PIXEL_PITCH = {pixel};"]
    members = [code.parameter("const Element*", Pointer(operand.buffer)) for operand in (first, second)]
    rows: Size
    if task.op is ops.WGRAD_PARTS:
        parts, rows, columns = fixed(output.shape[0]), shape.filters // groups, fixed(output.shape[-1])
        kind = f"WeightGradient<{columns // math.prod(shape.window.taps)}>"
        members += [code.integer(size, "i64") for size in (second.rows, part_pixels(second.rows, parts))]
    else:
        parts, rows, columns = 1, output.rows, fixed(output.shape[-1]) // groups
        kind = "DataGradient" if isinstance(task.op, ops.DataGradient) else "Forward"
        members.append(code.integer(rows))
    tile_columns = 16 if columns <= 16 else 32 if columns <= 32 else 64
    tile_rows = _TILE_ELEMENTS // tile_columns
    code.define(TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns)
    call = f"direct({kind}{{{', '.join(members)}}}, {code.result(task)}, {add_epilogue(code, task)})"
    tiles = (combine("cdiv", rows, tile_rows), combine("cdiv", columns, tile_columns))
    return code.finish(call, target, product((parts * groups, *tiles)), _THREADS)


DIRECT = fixed_family("direct", lambda task: isinstance(task.op, ops.Convolution), _kernel)
