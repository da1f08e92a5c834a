"""The launches that correct an image's or a filter's layout."""

import math

from kimectl.base.sizes import ceil_div, combine, fixed, product
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import KernelJob, Task
from kimectl.families.window import filter_columns, geometry
from kimectl.ir import ops
from kimectl.ir.operand import ALIGNMENT, TILE_COLUMNS
from kimectl.plan.launch import Pointer

_THREADS = 256
_TILE_ELEMENTS = 4096


def space_to_depth_kernel(task: Task, target: Target) -> KernelJob:
    """The image is a tensor, perhaps under `channels_last` and then a cast. There is no epilogue."""
    (node,), (x,), output = task.anchors, task.operands, task.output
    shape, planar = geometry(node), any(each.op is ops.CHANNELS_LAST for each in node.walk())
    run = shape.filters if shape.filters <= (32 if planar else 16) else ALIGNMENT
    code = KernelSource(
        node.op.name,
        "portable/space_to_depth.cuh",
        Element=x.dtype,
        Output=output.dtype,
        CHANNELS=shape.channels,
        COLUMNS=shape.filters,
        RUN=run,
        PLANAR=planar,
    )
    code.declarations.append(shape.declaration)
    source = code.parameter("const Element*", Pointer(x.buffer))
    copy = code.parameter("Output*", Pointer(output.buffer))
    blocks = combine("cdiv", combine("*", output.rows, shape.filters // run), _THREADS)
    return code.finish(
        f"space_to_depth({source}, {copy}, {code.live(task, output.rows)})", target, blocks, _THREADS
    )


def repack_filter_kernel(task: Task, target: Target) -> KernelJob:
    (node,), (w,) = task.anchors, task.operands
    tiles, rows, _ = map(fixed, node.shape)
    code = KernelSource(
        node.op.name,
        "portable/repack_filter.cuh",
        Element=w.dtype,
        FILTERS=fixed(w.shape[0]),
        ROWS=rows,
        RUN=ALIGNMENT,
        PACKED_TAPS=1 if node.window else math.prod(map(fixed, w.shape[2:])),
    )
    code.declarations.append(filter_columns(w.shape, node.window, tiles * TILE_COLUMNS))
    source = code.parameter("const Element*", Pointer(w.buffer))
    copy = code.parameter("Element*", Pointer(task.output.buffer))
    blocks = ceil_div(tiles * rows * TILE_COLUMNS // ALIGNMENT, _THREADS)
    return code.finish(f"repack_filter({source}, {copy})", target, blocks, _THREADS)


def channels_last_kernel(task: Task, target: Target) -> KernelJob:
    x = task.anchors[0].args[0].operand
    channels, pixels = x.shape[1], product(x.shape[2:])
    columns = next((side for side in (8, 16, 32) if isinstance(channels, int) and channels <= side), 64)
    rows = min(_TILE_ELEMENTS // columns, _THREADS)
    code = KernelSource(
        ops.CHANNELS_LAST.name,
        "portable/channels_last.cuh",
        Element=x.dtype,
        TILE_ROWS=rows,
        TILE_COLUMNS=columns,
        RUN=ALIGNMENT,
        PIXEL_RUN=math.gcd(pixels, ALIGNMENT) if isinstance(pixels, int) else 1,
    )
    source = f"{code.parameter('const Element*', Pointer(x.buffer))}, {code.integer(pixels, 'u32')}"
    call = f"channels_last({source}, {code.result(task)}, {add_epilogue(code, task)})"
    blocks = combine("*", combine("cdiv", task.output.rows, rows), combine("cdiv", channels, columns))
    return code.finish(code.if_live(task, blocks, 1, call), target, blocks, _THREADS)
