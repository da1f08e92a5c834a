"""The source and the launch of one configuration of kernels/sm90/gemm.cuh."""

from dataclasses import replace

from kimectl.dtypes import DType
from kimectl.families.entry import Entry
from kimectl.families.formula import BY_BOTH, BY_COLUMN, BY_ROW, add_epilogue, formula_operands, variation
from kimectl.families.sm90.instruction import wgmma
from kimectl.families.sm90.shape import HOPPER, Form, Shape
from kimectl.families.sm90.work import Work, matrix_map
from kimectl.families.stored import Stored
from kimectl.families.task import Recipe, Settings, Task
from kimectl.families.window import WGRAD_PARTS
from kimectl.ops.node import SCALE_BLOCK
from kimectl.plan.recipes import Pointer
from kimectl.sizes import MULTIPROCESSORS, Size, ceil_div, combine


def _residual(task: Task, work: Work) -> Stored | None:
    """An operand of the epilogue that TMA can load just as it stores the output."""
    fitting = (
        stored
        for stored in formula_operands(task)
        if stored.shape == task.output.shape and stored.dtype.bytes == 2 and stored.is_aligned
    )
    return None if work.scattered or task.output.dtype.bytes != 2 else next(fitting, None)


def has_constant_w(task: Task) -> bool:
    """Whether no launch of the plan writes what the kernel loads as w, which for a weight gradient is x."""
    x, ws = task.factors
    return all(each.role in ("weight", "fold") for each in ([x] if task.op == WGRAD_PARTS else ws))


def form_of(task: Task, work: Work) -> Form:
    output = task.output
    widths = {
        kind: sum(stored.dtype.bytes for stored in formula_operands(task) if variation(stored) == kind)
        for kind in (BY_ROW, BY_COLUMN)
    }
    stageable = output.is_aligned and output.dtype.bytes <= 4 and not output.is_packed
    return Form(
        len(task.anchors),
        output.dtype.bytes,
        stageable,
        stageable and _residual(task, work) is not None,
        widths[BY_ROW],
        widths[BY_COLUMN],
        task.factors[0].dtype.is_fp8,
        task.op == "scaled_linear",
        work.x_transposed,
        work.w_transposed,
        task.anchors[0].tf32 and (work.x_transposed or work.w_transposed),
        work.groups,
    )


def _lookahead(task: Task, shape: Shape, deferred: int, fetched: Stored | None) -> int:
    """How many units of the epilogue's operands the spare registers can hold in flight."""
    run = shape.run
    registers = sum(
        4 * (ceil_div(run * stored.dtype.bytes, 4) if stored.alignment % run == 0 else run)
        for stored in formula_operands(task)
        if variation(stored) == BY_BOTH and stored != fetched
    )
    room = shape.spare_registers - shape.unit_registers * deferred - 16
    return max(0, min(shape.units, 8, room // registers - shape.burst_units)) if registers else 0


def _blocks(task: Task, work: Work, shape: Shape) -> Size:
    down = combine("cdiv", work.rows, shape.tile_m * shape.cluster_m)
    # Each group may start a tile, and so may the rows after the last.
    down = combine("min", work.rows, combine("+", down, work.groups)) if work.groups else down
    across = combine("cdiv", task.output.columns, shape.tile_n * shape.cluster_n)
    clusters = combine("*", combine("*", down, work.count), across)
    room = combine("//", combine("*", MULTIPROCESSORS, shape.resident), shape.cluster)
    if work.groups or (work.scattered and shape.persistent):
        clusters = combine("min", clusters, room)
    elif shape.persistent:
        # The fewest blocks that need no more waves: the multiprocessors left over start the next launch.
        clusters = combine("cdiv", clusters, combine("max", combine("cdiv", clusters, room), 1))
    return combine("*", clusters, shape.cluster)


def _constants(task: Task, work: Work, shape: Shape, deferred: int, fetched: Stored | None) -> dict[str, int]:
    columns = task.output.columns
    whole = isinstance(columns, int) and columns % (shape.tile_n * shape.cluster_n) == 0
    return {
        "PRODUCTS": shape.form.products,
        "SWAPPED": shape.swapped,
        "TILE_M": shape.tile_m,
        "TILE_N": shape.tile_n,
        "WARPGROUPS": shape.warpgroups,
        "PINGPONG": bool(shape.pingpong),
        "PERSISTENT": bool(shape.persistent),
        "SPLIT": shape.split,
        "CLUSTER_M": shape.cluster_m,
        "CLUSTER_N": shape.cluster_n,
        "STAGES": shape.stages,
        "STAGED": bool(shape.staged),
        "FETCHED": bool(fetched),
        "PIECE": shape.piece,
        "LOOKAHEAD": _lookahead(task, shape, deferred, fetched),
        "DEFERRED": deferred,
        "RAGGED": bool(formula_operands(task)) and not whole,
        "MAY_IDLE": work.may_idle,
        "X_TRANSPOSED": work.x_transposed,
        "W_TRANSPOSED": work.w_transposed,
        "W_CONSTANT": has_constant_w(task),
        "X_GIVEN": task.factors[0].role == "input",
        "X_BYTES": shape.x_bytes,
        "W_BYTES": shape.w_bytes,
        "STAGE_BYTES": shape.stage_bytes,
        "WARP_STAGING_BYTES": shape.warp_staging_bytes,
        "STAGING_OFFSET": shape.staging_offset,
        "BARRIER_OFFSET": shape.barrier_offset,
        "SHARED_BYTES": shape.shared_bytes,
    }


def _main_loop(entry: Entry, task: Task, shape: Shape) -> str:
    (x, ws), form = task.factors, shape.form
    entry.declarations.append(wgmma(x.dtype, ws[0].dtype, shape, form.gathers))
    entry.include(f"sm90/{'promoted' if form.promoted else 'gathered' if form.gathers else 'mainloop'}.cuh")
    if form.block_scaled:
        members = [entry.parameter("const f32*", Pointer(node.name)) for node in task.anchors[0].args[2:]]
        members += map(entry.integer, (combine("//", x.columns, SCALE_BLOCK), task.output.columns))
        return f"PromotedLoop<BlockScales<{SCALE_BLOCK}>>{{{{{', '.join(members)}}}}}"
    return (
        "PromotedLoop<Unscaled>{}" if form.promoted else "GatheringLoop{}" if form.gathers else "MainLoop{}"
    )


def gemm_recipe(family: str, task: Task, work: Work, shape: Shape, settings: Settings) -> Recipe:
    x, output = task.factors[0], task.output
    fetched = _residual(task, work) if shape.fetched else None
    sums = DType.F32 if x.dtype.is_float else DType.I32
    entry = Entry(
        family,
        "sm90/gemm.cuh",
        Element=x.dtype,
        Sum=sums,
        Fetched=fetched.dtype if fetched else DType.F16,
        **_constants(task, work, shape, settings["deferred"], fetched),
    )
    wiring = work.wire(entry, shape)
    multiply = wiring.multiply or _main_loop(entry, task, shape)
    blocks = _blocks(task, work, shape)
    scouts = combine("*", combine("min", blocks, 1), settings["scouts"])
    overlap = [entry.integer(settings[name]) for name in ("early", "prefetch", "ahead")]
    overlap += [
        entry.integer(scouts, "u32"),
        *(entry.integer(settings[name]) for name in ("scouted", "trigger")),
    ]
    loader = f"Loader{{{wiring.x}, {wiring.w}, Overlap{{{', '.join(overlap)}}}}}"
    schedule = wiring.schedule
    if not work.groups:
        order = (settings[name] for name in ("band", "run", "backwards"))
        sizes = ", ".join(map(entry.integer, (work.rows, output.columns, *order)))
        schedule = f"Grid({schedule}, {sizes}, {str(work.shares_w).lower()})"

    box = (shape.piece, 16) if shape.swapped else (16, shape.piece)
    rows = None if work.scattered else work.rows
    maps = ", ".join(
        f"&{entry.tensor_map(matrix_map(stored, *box, rows=rows))}" if stored and shape.staged else "nullptr"
        for stored in (output, fetched)
    )
    # Sums that are stored as they stand need no arithmetic, which for i32 would be f64's.
    result = entry.result(task, sums if task.value in task.anchors and output.dtype is sums else task.real)
    pace, evict = (entry.integer(settings[name]) for name in ("pace", "evict"))
    destination = f"Destination{{{result}, {maps}, {pace}, {evict} != 0}}"
    call = f"gemm({loader}, {schedule}, {multiply}, {destination}, {add_epilogue(entry, task, fetched)})"
    recipe = entry.finish(call, HOPPER, combine("+", blocks, scouts), shape.threads, shape.resident)
    launch = replace(recipe.launch, shared_bytes=shape.shared_bytes, cluster=(shape.cluster, 1, 1))
    return replace(recipe, launch=launch)
