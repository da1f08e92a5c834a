"""The source and the launch of one configuration of kernels/portable/gemm/gemm.cuh."""

from dataclasses import replace

from kimectl.base.sizes import Size, combine, fixed, names_in, product, total
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue, held_operands
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.portable.config import PortableConfig
from kimectl.families.portable.problem import (
    PortableProblem,
    Reading,
    batch_and_rows,
    depth,
    filter_groups,
    line_length,
)
from kimectl.families.task import KernelJob, Task
from kimectl.families.window import geometry, image_strides
from kimectl.ir import ops
from kimectl.ir.operand import ACCESS_BYTES, TILE_BYTES, Operand

_BAND_ROWS = 2048
_RUN = 8  # the columns that a thread writes at once
_MOST_BATCH = 4


def _matrix(
    code: KernelSource, task: Task, operand: Operand, reading: Reading, panel: str, batched: bool
) -> str:
    line = product((line_length(task, operand), operand.dtype.bytes))
    step: Size = TILE_BYTES
    if operand.is_packed or reading.transposed:
        step = product((line, operand.rows if operand.is_packed else operand.tile_columns))
    matrix = product((line, operand.shape[-2])) if batched and len(operand.shape) > 2 else 0
    # Past a transposed line's end lie only rows whose results are dropped.
    whole = operand.alignment * operand.dtype.bytes % ACCESS_BYTES == 0 or reading.transposed
    padded = str(operand.layout == "padded" and not whole).lower()
    data = code.parameter("const u8*", pointer(operand))
    # A constant stride saves registers. Others are parameters, so that one kernel serves many shapes.
    strides = ", ".join(
        str(stride) if stride in (0, TILE_BYTES) else code.integer(stride, "i64")
        for stride in (line, step, matrix)
    )
    return f"Matrix<{panel}, {reading.access}, {padded}>{{{data}, {strides}}}"


def _windows(code: KernelSource, task: Task) -> str:
    x, (w, *_) = task.factors
    image = geometry(task.anchors[0])
    code.declarations.append(image.declaration)
    code.define(GROUPS=image.window.groups, CHANNELS=image.group[0], CHANNELS_FIRST=not w.is_packed)
    outer, *inner = image_strides(x)
    strides = (product((stride, x.dtype.bytes)) for stride in (outer, *[0] * (3 - len(inner)), *inner))
    data = code.parameter("const u8*", pointer(x))
    return f"Windows{{{data}, {', '.join(code.integer(stride, 'i64') for stride in strides)}}}"


def _schedule(code: KernelSource, task: Task, tile_m: int) -> tuple[str, Size]:
    """The schedule, and its rows of tiles."""
    batch, rows = batch_and_rows(task)
    down = combine("cdiv", rows, tile_m)
    if task.op is not ops.GROUPED_LINEAR:
        kind, schedule = "Batch", f"Batch{{{code.integer(rows)}}}"
        if not names_in(rows).isdisjoint(task.device_dims):
            kind, schedule = "TrimmedBatch", f"TrimmedBatch{{{schedule}, {code.live(task, rows)}}}"
        if (groups := filter_groups(task)) > 1:
            schedule = f"SideBySide<{kind}, {groups}, {fixed(task.output.columns) // groups}>{{{schedule}}}"
        return schedule, combine("*", batch, down)
    ends = task.anchors[0].args[-1]
    members = code.integer(rows), code.parameter("const i32*", pointer(ends.operand))
    # Each group's end can cut a tile in two.
    most = combine("min", rows, combine("+", down, ends.shape[0]))
    return f"Groups{{{', '.join(members)}, {code.integer(ends.shape[0])}}}", most


def _scales(code: KernelSource, task: Task, problem: PortableProblem) -> str:
    if not problem.scaled:
        return "Unscaled{}"
    pointers = (code.parameter("const f32*", pointer(node.operand)) for node in task.anchors[0].args[2:])
    return f"BlockScales{{{', '.join(pointers)}}}"


def _batch(task: Task, config: PortableConfig) -> int:
    """The runs whose operands a thread holds at once, in a third of its registers."""
    runs = config.tile_m * config.tile_n // (_RUN * config.threads)
    sizes = (each.dtype.bytes if each.alignment % _RUN == 0 else 8 for each in held_operands(task))
    registers = _RUN * (task.real.bytes + sum(sizes)) // 4
    return max(1, min(_MOST_BATCH, runs, config.register_limit // 3 // registers))


def gemm_kernel(
    family: str, task: Task, problem: PortableProblem, config: PortableConfig, target: Target
) -> KernelJob:
    x, ws = task.factors
    headers = (problem.core, *["windows"] * problem.gathers, "gemm")
    # Copies of w that are issued before the wait all delay the first step, so they need a head start.
    starts_early = target.overlaps_launches and config.resident > 1
    code = KernelSource(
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
        SPLIT=config.split,
        BAND=_BAND_ROWS // config.tile_m,
        BATCH=_batch(task, config),
        SHARED_BYTES=config.shared_bytes(problem),
    )
    if problem.gathers:
        first = _windows(code, task)
    else:
        first = _matrix(code, task, x, problem.x, "XPanel", task.op is ops.MATMUL)
    stacked = task.op in (ops.MATMUL, ops.GROUPED_LINEAR)
    seconds = [_matrix(code, task, w, problem.w, "WPanel", stacked) for w in ws]
    schedule, down = _schedule(code, task, config.tile_m)
    operands = (
        f"{first}, {{{', '.join(seconds)}}}, {code.integer(depth(task))}, {_scales(code, task, problem)}"
    )
    function, results = "gemm", ", ".join(code.results(task))
    if len(task.outputs) > 1:
        function, results = "sibling_gemms", f"{{{results}}}"
    call = f"{function}({operands}, {schedule}, {results}, {add_epilogue(code, task)})"
    groups = filter_groups(task)
    across = total(combine("cdiv", each.columns, groups * config.tile_n) for each in task.outputs)
    blocks = product((down, groups, across))
    job = code.finish(call, target, blocks, config.threads, config.resident)
    return replace(job, launch=replace(job.launch, shared_bytes=config.shared_bytes(problem)))
