"""The source and the launch of one configuration of kernels/portable/gemm/gemm.cuh."""

from dataclasses import replace

from kimectl.base.sizes import Size, combine, product
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue, formula_operands
from kimectl.families.codegen.source import KernelSource
from kimectl.families.portable.config import Config
from kimectl.families.portable.problem import Operand, Problem, batch_and_rows, depth, line_length
from kimectl.families.stored import ACCESS_BYTES, TILE_BYTES, Stored
from kimectl.families.task import KernelJob, Task
from kimectl.families.window import geometry, image_strides
from kimectl.plan.launch import Pointer

_BAND_ROWS = 2048
_RUN = 8  # the columns that a thread writes at once
_MOST_BATCH = 4


def _matrix(
    entry: KernelSource, task: Task, stored: Stored, operand: Operand, panel: str, batched: bool
) -> str:
    line = product((line_length(task, stored), stored.dtype.bytes))
    step: Size = TILE_BYTES
    if stored.is_packed or operand.transposed:
        step = product((line, stored.rows if stored.is_packed else stored.tile_columns))
    matrix = product((line, stored.shape[-2])) if batched and len(stored.shape) > 2 else 0
    # Past a transposed line's end lie only rows whose results are dropped.
    whole = stored.alignment * stored.dtype.bytes % ACCESS_BYTES == 0 or operand.transposed
    padded = str(stored.layout == "padded" and not whole).lower()
    data = entry.parameter("const u8*", Pointer(stored.name))
    # A constant stride saves registers. Others are parameters, so that one kernel serves many shapes.
    strides = ", ".join(
        str(stride) if stride in (0, TILE_BYTES) else entry.integer(stride, "i64")
        for stride in (line, step, matrix)
    )
    return f"Matrix<{panel}, {operand.access}, {padded}>{{{data}, {strides}}}"


def _windows(entry: KernelSource, task: Task) -> str:
    x, (w, *_) = task.factors
    image = geometry(task.anchors[0])
    entry.declarations.append(image.declaration)
    entry.define(CHANNELS=image.channels, CHANNELS_FIRST=not w.is_packed)
    outer, *inner = image_strides(x)
    strides = (product((stride, x.dtype.bytes)) for stride in (outer, *[0] * (3 - len(inner)), *inner))
    data = entry.parameter("const u8*", Pointer(x.name))
    return f"Windows{{{data}, {', '.join(entry.integer(stride, 'i64') for stride in strides)}}}"


def _schedule(entry: KernelSource, task: Task, tile_m: int) -> tuple[str, Size]:
    """The schedule, and its rows of tiles."""
    batch, rows = batch_and_rows(task)
    down = combine("cdiv", rows, tile_m)
    if task.op != "grouped_linear":
        return f"Batch{{{entry.integer(rows)}}}", combine("*", batch, down)
    ends = task.anchors[0].args[-1]
    members = entry.integer(rows), entry.parameter("const i32*", Pointer(ends.name))
    # Each group's end can cut a tile in two.
    most = combine("min", rows, combine("+", down, ends.shape[0]))
    return f"Groups{{{', '.join(members)}, {entry.integer(ends.shape[0])}}}", most


def _scales(entry: KernelSource, task: Task, problem: Problem) -> str:
    if not problem.scaled:
        return "Unscaled{}"
    pointers = (entry.parameter("const f32*", Pointer(node.name)) for node in task.anchors[0].args[2:])
    return f"BlockScales{{{', '.join(pointers)}}}"


def _batch(task: Task, config: Config) -> int:
    """The runs whose operands a thread holds at once, in a third of its registers."""
    runs = config.tile_m * config.tile_n // (_RUN * config.threads)
    sizes = (each.dtype.bytes if each.alignment % _RUN == 0 else 8 for each in formula_operands(task))
    registers = _RUN * (task.real.bytes + sum(sizes)) // 4
    return max(1, min(_MOST_BATCH, runs, config.register_limit // 3 // registers))


def gemm_recipe(family: str, task: Task, problem: Problem, config: Config, target: Target) -> KernelJob:
    x, ws = task.factors
    headers = (problem.core, *["windows"] * problem.gathers, "gemm")
    # Copies of w that are issued before the wait all delay the first step, so they need a head start.
    starts_early = target.overlaps_launches and config.resident > 1
    entry = KernelSource(
        family,
        *(f"portable/gemm/{header}.cuh" for header in headers),
        XElement=x.dtype,
        WElement=ws[0].dtype,
        PRODUCTS=problem.products,
        X_TRANSPOSED=problem.x.transposed,
        W_TRANSPOSED=problem.w.transposed,
        W_EARLY=starts_early and all(w.role == "weight" for w in ws),
        TILE_M=config.tile_m,
        TILE_N=config.tile_n,
        WARPS_M=config.warps_m,
        WARPS_N=config.warps_n,
        STAGES=config.stages,
        BAND=_BAND_ROWS // config.tile_m,
        BATCH=_batch(task, config),
        SHARED_BYTES=config.shared_bytes(problem),
    )
    if problem.gathers:
        first = _windows(entry, task)
    else:
        first = _matrix(entry, task, x, problem.x, "XPanel", task.op == "matmul")
    stacked = task.op in ("matmul", "grouped_linear")
    seconds = ", ".join(_matrix(entry, task, w, problem.w, "WPanel", stacked) for w in ws)
    schedule, down = _schedule(entry, task, config.tile_m)
    operands = f"{first}, {{{seconds}}}, {entry.integer(depth(task))}, {_scales(entry, task, problem)}"
    call = f"gemm({operands}, {schedule}, {entry.result(task)}, {add_epilogue(entry, task)})"
    blocks = combine("*", down, combine("cdiv", task.output.columns, config.tile_n))
    recipe = entry.finish(call, target, blocks, config.threads, config.resident)
    return replace(recipe, launch=replace(recipe.launch, shared_bytes=config.shared_bytes(problem)))
