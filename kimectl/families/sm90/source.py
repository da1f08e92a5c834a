"""The source and the launch of one configuration of kernels/sm90/gemm.cuh."""

from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import MULTIPROCESSORS, Size, ceil_div, combine
from kimectl.families.codegen.epilogue import (
    BY_BOTH,
    BY_COLUMN,
    BY_ROW,
    add_epilogue,
    formula_operands,
    variation,
)
from kimectl.families.codegen.source import KernelSource
from kimectl.families.sm90.config import HOPPER, Config, Traits
from kimectl.families.sm90.instruction import wgmma
from kimectl.families.sm90.mapping import GemmMapping, matrix_map
from kimectl.families.stored import Stored
from kimectl.families.task import KernelJob, Settings, Task
from kimectl.families.window import WGRAD_PARTS
from kimectl.ops.node import SCALE_BLOCK
from kimectl.plan.launch import Pointer


def _residual(task: Task, mapping: GemmMapping) -> Stored | None:
    """An operand of the epilogue that TMA can load just as it stores the output."""
    fitting = (
        stored
        for stored in formula_operands(task)
        if stored.shape == task.output.shape and stored.dtype.bytes == 2 and stored.is_aligned
    )
    return None if mapping.scattered or task.output.dtype.bytes != 2 else next(fitting, None)


def has_constant_w(task: Task) -> bool:
    """Whether no launch of the plan writes what the kernel loads as w, which for a weight gradient is x."""
    x, ws = task.factors
    return all(each.role in ("weight", "fold") for each in ([x] if task.op == WGRAD_PARTS else ws))


def traits_of(task: Task, mapping: GemmMapping) -> Traits:
    output = task.output
    widths = {
        kind: sum(stored.dtype.bytes for stored in formula_operands(task) if variation(stored) == kind)
        for kind in (BY_ROW, BY_COLUMN)
    }
    stageable = output.is_aligned and output.dtype.bytes <= 4 and not output.is_packed
    return Traits(
        len(task.anchors),
        output.dtype.bytes,
        stageable,
        stageable and _residual(task, mapping) is not None,
        widths[BY_ROW],
        widths[BY_COLUMN],
        task.factors[0].dtype.is_fp8,
        task.op == "scaled_linear",
        mapping.x_transposed,
        mapping.w_transposed,
        task.anchors[0].tf32 and (mapping.x_transposed or mapping.w_transposed),
        mapping.groups,
    )


def _lookahead(task: Task, config: Config, deferred: int, fetched: Stored | None) -> int:
    """How many units of the epilogue's operands the spare registers can hold in flight."""
    run = config.run
    registers = sum(
        4 * (ceil_div(run * stored.dtype.bytes, 4) if stored.alignment % run == 0 else run)
        for stored in formula_operands(task)
        if variation(stored) == BY_BOTH and stored != fetched
    )
    room = config.spare_registers - config.unit_registers * deferred - 16
    return max(0, min(config.units, 8, room // registers - config.burst_units)) if registers else 0


def _blocks(task: Task, mapping: GemmMapping, config: Config) -> Size:
    down = combine("cdiv", mapping.rows, config.tile_m * config.cluster_m)
    # Each group may start a tile, and so may the rows after the last.
    down = combine("min", mapping.rows, combine("+", down, mapping.groups)) if mapping.groups else down
    across = combine("cdiv", task.output.columns, config.tile_n * config.cluster_n)
    clusters = combine("*", combine("*", down, mapping.count), across)
    room = combine("//", combine("*", MULTIPROCESSORS, config.resident), config.cluster)
    if mapping.groups or (mapping.scattered and config.persistent):
        clusters = combine("min", clusters, room)
    elif config.persistent:
        # The fewest blocks that need no more waves: the multiprocessors left over start the next launch.
        clusters = combine("cdiv", clusters, combine("max", combine("cdiv", clusters, room), 1))
    return combine("*", clusters, config.cluster)


def _constants(
    task: Task, mapping: GemmMapping, config: Config, deferred: int, fetched: Stored | None
) -> dict[str, int]:
    columns = task.output.columns
    whole = isinstance(columns, int) and columns % (config.tile_n * config.cluster_n) == 0
    return {
        "PRODUCTS": config.traits.products,
        "SWAPPED": config.swapped,
        "TILE_M": config.tile_m,
        "TILE_N": config.tile_n,
        "WARPGROUPS": config.warpgroups,
        "PINGPONG": bool(config.pingpong),
        "PERSISTENT": bool(config.persistent),
        "SPLIT": config.split,
        "CLUSTER_M": config.cluster_m,
        "CLUSTER_N": config.cluster_n,
        "STAGES": config.stages,
        "STAGED": bool(config.staged),
        "FETCHED": bool(fetched),
        "PIECE": config.piece,
        "LOOKAHEAD": _lookahead(task, config, deferred, fetched),
        "DEFERRED": deferred,
        "RAGGED": bool(formula_operands(task)) and not whole,
        "MAY_IDLE": mapping.may_idle,
        "X_TRANSPOSED": mapping.x_transposed,
        "W_TRANSPOSED": mapping.w_transposed,
        "W_CONSTANT": has_constant_w(task),
        "X_GIVEN": task.factors[0].role == "input",
        "X_BYTES": config.x_bytes,
        "W_BYTES": config.w_bytes,
        "STAGE_BYTES": config.stage_bytes,
        "WARP_STAGING_BYTES": config.warp_staging_bytes,
        "STAGING_OFFSET": config.staging_offset,
        "BARRIER_OFFSET": config.barrier_offset,
        "SHARED_BYTES": config.shared_bytes,
    }


def _main_loop(entry: KernelSource, task: Task, config: Config) -> str:
    (x, ws), traits = task.factors, config.traits
    entry.declarations.append(wgmma(x.dtype, ws[0].dtype, config, traits.gathers))
    entry.include(
        f"sm90/{'promoted' if traits.promoted else 'gathered' if traits.gathers else 'mainloop'}.cuh"
    )
    if traits.block_scaled:
        members = [entry.parameter("const f32*", Pointer(node.name)) for node in task.anchors[0].args[2:]]
        members += map(entry.integer, (combine("//", x.columns, SCALE_BLOCK), task.output.columns))
        return f"PromotedLoop<BlockScales<{SCALE_BLOCK}>>{{{{{', '.join(members)}}}}}"
    return (
        "PromotedLoop<Unscaled>{}"
        if traits.promoted
        else "GatheringLoop{}"
        if traits.gathers
        else "MainLoop{}"
    )


def gemm_recipe(
    family: str, task: Task, mapping: GemmMapping, config: Config, settings: Settings
) -> KernelJob:
    x, output = task.factors[0], task.output
    fetched = _residual(task, mapping) if config.fetched else None
    sums = DType.F32 if x.dtype.is_float else DType.I32
    entry = KernelSource(
        family,
        "sm90/gemm.cuh",
        Element=x.dtype,
        Sum=sums,
        Fetched=fetched.dtype if fetched else DType.F16,
        **_constants(task, mapping, config, settings["deferred"], fetched),
    )
    wiring = mapping.wire(entry, config)
    multiply = wiring.multiply or _main_loop(entry, task, config)
    blocks = _blocks(task, mapping, config)
    scouts = combine("*", combine("min", blocks, 1), settings["scouts"])
    overlap = [entry.integer(settings[name]) for name in ("early", "prefetch", "ahead")]
    overlap += [
        entry.integer(scouts, "u32"),
        *(entry.integer(settings[name]) for name in ("scouted", "trigger")),
    ]
    loader = f"Loader{{{wiring.x}, {wiring.w}, Overlap{{{', '.join(overlap)}}}}}"
    schedule = wiring.schedule
    if not mapping.groups:
        order = (settings[name] for name in ("band", "run", "backwards"))
        sizes = ", ".join(map(entry.integer, (mapping.rows, output.columns, *order)))
        schedule = f"Grid({schedule}, {sizes}, {str(mapping.shares_w).lower()})"

    box = (config.piece, 16) if config.swapped else (16, config.piece)
    rows = None if mapping.scattered else mapping.rows
    maps = ", ".join(
        f"&{entry.tensor_map(matrix_map(stored, *box, rows=rows))}" if stored and config.staged else "nullptr"
        for stored in (output, fetched)
    )
    # Sums that are stored as they stand need no arithmetic, which for i32 would be f64's.
    result = entry.result(task, sums if task.value in task.anchors and output.dtype is sums else task.real)
    pace, evict = (entry.integer(settings[name]) for name in ("pace", "evict"))
    destination = f"Destination{{{result}, {maps}, {pace}, {evict} != 0}}"
    call = f"gemm({loader}, {schedule}, {multiply}, {destination}, {add_epilogue(entry, task, fetched)})"
    recipe = entry.finish(call, HOPPER, combine("+", blocks, scouts), config.threads, config.resident)
    launch = replace(recipe.launch, shared_bytes=config.shared_bytes, cluster=(config.cluster, 1, 1))
    return replace(recipe, launch=launch)
