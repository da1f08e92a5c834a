"""The source and the launch of one configuration of kernels/sm90/gemm.cuh."""

from dataclasses import replace

from kimectl.dtypes import DType
from kimectl.families.entry import Entry
from kimectl.families.formula import add_epilogue, formula_operands
from kimectl.families.sm90.shape import HOPPER, ROW_BYTES, Shape
from kimectl.families.task import TILE_COLUMNS, Recipe, Settings, Stored, Task
from kimectl.families.window import Geometry, geometry
from kimectl.plan.recipes import TensorMap, Traversal
from kimectl.sizes import MULTIPROCESSORS, Size, ceil_div, combine, evaluate, product

_X_PREFETCH_STEPS = 4


def _wgmma(element: DType, width: int) -> str:
    """The instruction names each of its registers, so it cannot be written once for all widths."""
    count = width // 2
    names = ", ".join(f"%{index}" for index in range(count))
    bindings = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return f"""\
DEVICE void wgmma(f32 (&sums)[{count}], u64 slab, u64 wide, bool accumulate) {{
  asm volatile("{{ .reg .pred keep; setp.ne.u32 keep, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element} {{{names}}},"
               " %{count}, %{count + 1}, keep, 1, 1, 0, 0; }}"
               : {bindings} : "l"(slab), "l"(wide), "r"(u32(accumulate)));
}}"""


def _tensor_map(stored: Stored, box_rows: Size, box_columns: int = TILE_COLUMNS) -> TensorMap:
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    if stored.is_packed:
        extents = (TILE_COLUMNS, stored.rows, combine("//", stored.pitch, TILE_COLUMNS))
        strides = (ROW_BYTES, combine("*", stored.rows, ROW_BYTES))
    else:
        extents, strides = (stored.columns, stored.rows, 1), (combine("*", stored.pitch, 2), stored.bytes)
    return TensorMap(stored.name, 2, extents, strides, (box_columns, box_rows, 1), swizzle=2 * box_columns)


def _image_map(x: Stored, image: Geometry, pixels: Size) -> TensorMap:
    extents = x.shape[::-1]
    strides = tuple(product((2, *extents[:axis])) for axis in range(1, len(extents)))
    lower, upper = image.corners
    walk = Traversal(lower[::-1], upper[::-1], image.window.stride[::-1])
    return TensorMap(x.name, 2, extents, strides, (TILE_COLUMNS, pixels), ROW_BYTES, walk)


def _lookahead(task: Task, shape: Shape, deferred: int) -> int:
    """How many units of the epilogue's operands the spare registers can hold in flight."""
    run = 1 if shape.swapped else 2
    registers = 0
    for stored in formula_operands(task):
        loads = (1 if stored.rows == 1 else 2) * (1 if stored.columns == 1 else 2)
        registers += loads * (ceil_div(run * stored.dtype.bytes, 4) if stored.alignment % run == 0 else run)
    units = shape.sums // shape.products // (4 * run)
    return (
        max(
            0,
            min(
                units, 8, (shape.spare_registers - 4 * deferred - 16) // registers - shape.piece // (8 * run)
            ),
        )
        if registers
        else 0
    )


def _blocks(task: Task, shape: Shape) -> Size:
    down = combine("cdiv", task.output.rows, shape.tile_m * shape.cluster_m)
    clusters = combine("*", down, combine("cdiv", task.output.columns, shape.tile_n * shape.cluster_n))
    if shape.persistent:
        # The fewest blocks that need no more waves: the multiprocessors left over start the next launch.
        room = combine("//", combine("*", MULTIPROCESSORS, shape.resident), shape.cluster)
        clusters = combine("cdiv", clusters, combine("max", combine("cdiv", clusters, room), 1))
    return combine("*", clusters, shape.cluster)


def gemm_recipe(family: str, task: Task, shape: Shape, settings: Settings) -> Recipe:
    x, ws = task.factors
    image = geometry(task.anchors[0]) if task.anchors[0].window else None
    constant = all(w.role == "weight" for w in ws)
    columns = evaluate(task.output.columns, {})
    deferred = settings["deferred"]
    entry = Entry(
        family,
        "sm90/im2col.cuh" if image else "sm90/rows.cuh",
        "sm90/gemm.cuh",
        Element=x.dtype,
        PRODUCTS=shape.products,
        SWAPPED=shape.swapped,
        TILE_M=shape.tile_m,
        TILE_N=shape.tile_n,
        WARPGROUPS=shape.warpgroups,
        PINGPONG=bool(shape.pingpong),
        PERSISTENT=bool(shape.persistent),
        SPLIT=shape.split,
        CLUSTER_M=shape.cluster_m,
        CLUSTER_N=shape.cluster_n,
        STAGES=shape.stages,
        STAGED=shape.staged,
        PIECE=shape.piece,
        LOOKAHEAD=_lookahead(task, shape, deferred),
        DEFERRED=deferred,
        RAGGED=bool(formula_operands(task)) and columns % (shape.tile_n * shape.cluster_n) != 0,
        W_TILED=ws[0].is_packed,
        W_CONSTANT=constant,
        STAGING_OFFSET=shape.staging_offset,
        BARRIER_OFFSET=shape.barrier_offset,
        SHARED_BYTES=shape.shared_bytes,
    )
    entry.declarations.append(_wgmma(x.dtype, shape.width))
    if image:
        entry.declarations.append(image.declaration)
        entry.define(AXES=len(image.sizes), CHANNELS=image.channels)
    x_rows = shape.tile_m // shape.cluster_n
    x_map, x_tail = (
        entry.tensor_map(_image_map(x, image, rows) if image else _tensor_map(x, rows))
        for rows in (x_rows, combine("max", combine("%", task.output.rows, x_rows), 1))
    )
    w_maps = ", ".join(f"&{entry.tensor_map(_tensor_map(w, shape.tile_n // shape.cluster_m))}" for w in ws)
    # An unstaged kernel never reads the output's map, so any will do.
    output_map = entry.tensor_map(_tensor_map(task.output, 16, shape.piece)) if shape.staged else x_map
    prefetches = (settings["prefetch"] * constant, _X_PREFETCH_STEPS * (x.role == "input"))
    loader = f"Loader{{{x_map}, {x_tail}, {{{w_maps}}}, {', '.join(map(entry.integer, prefetches))}}}"
    steps, band = entry.integer(combine("cdiv", ws[0].columns, TILE_COLUMNS)), entry.integer(settings["band"])
    call = f"gemm({loader}, {steps}, {band}, {output_map}, {entry.result(task)}, {add_epilogue(entry, task)})"
    recipe = entry.finish(call, HOPPER, _blocks(task, shape), shape.threads, shape.resident)
    launch = replace(recipe.launch, shared_bytes=shape.shared_bytes, cluster=(shape.cluster, 1, 1))
    return replace(recipe, launch=launch)
