"""The source and the launch of one configuration of kernels/sm90/gemm.cuh."""

from collections.abc import Callable
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import MULTIPROCESSORS, Size, ceil_div, combine, names_in, total
from kimectl.families.codegen.epilogue import (
    BY_BOTH,
    BY_COLUMN,
    BY_ROW,
    add_epilogue,
    epilogue_operands,
    held_operands,
    variation,
)
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.sm90.config import HOPPER, Config, Traits
from kimectl.families.sm90.instruction import wgmma
from kimectl.families.sm90.mapping import GemmMapping, Wiring, matrix_map
from kimectl.families.task import KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.operand import Operand


def _residual(task: Task, mapping: GemmMapping) -> Operand | None:
    """An operand of the epilogue that TMA can load just as it stores the output."""
    fitting = (
        operand
        for operand in epilogue_operands(task)
        if operand.shape == task.output.shape and operand.dtype.bytes == 2 and operand.is_aligned
    )
    return (
        None
        if mapping.scattered or task.output.dtype.bytes != 2 or len(task.outputs) > 1
        else next(fitting, None)
    )


def has_constant_w(task: Task) -> bool:
    """Whether no launch of the plan writes what the kernel loads as w, which for a weight gradient is x."""
    x, ws = task.factors
    return all(each.is_constant for each in ([x] if task.op is ops.WGRAD_PARTS else ws))


def traits_of(task: Task, mapping: GemmMapping) -> Traits:
    output = mapping.sections.rows_of(task.output)
    widths = {
        kind: sum(operand.dtype.bytes for operand in held_operands(task) if variation(operand) == kind)
        for kind in (BY_ROW, BY_COLUMN)
    }
    stageable = output.is_aligned and output.dtype.bytes <= 4 and not output.is_packed
    return Traits(
        products=len(task.parts[0].anchors),
        output_bytes=output.dtype.bytes,
        stageable=stageable,
        fetchable=stageable and _residual(task, mapping) is not None,
        row_bytes=widths[BY_ROW],
        column_bytes=widths[BY_COLUMN],
        promoted=task.factors[0].dtype.is_fp8,
        block_scaled=task.op is ops.SCALED_LINEAR,
        x_transposed=mapping.x_transposed,
        w_transposed=mapping.w_transposed,
        gathers=task.anchors[0].tf32 and (mapping.x_transposed or mapping.w_transposed),
        groups=mapping.groups,
    )


def _lookahead(task: Task, config: Config, deferred: int, fetched: Operand | None) -> int:
    """How many units of the epilogue's operands the spare registers can hold in flight."""
    run = config.run
    registers = sum(
        4 * (ceil_div(run * operand.dtype.bytes, 4) if operand.alignment % run == 0 else run)
        for operand in held_operands(task)
        if variation(operand) == BY_BOTH and operand != fetched
    )
    room = config.spare_registers - config.unit_registers * deferred - 16
    return max(0, min(config.units, 8, room // registers - config.burst_units)) if registers else 0


def _blocks(task: Task, mapping: GemmMapping, config: Config) -> Size:
    down = combine("cdiv", mapping.rows, config.tile_m * config.cluster_m)
    # Each group may start a tile, and so may the rows after the last.
    down = combine("min", mapping.rows, combine("+", down, mapping.groups)) if mapping.groups else down
    outputs = map(mapping.sections.rows_of, task.outputs)
    across = total(combine("cdiv", each.columns, config.tile_n * config.cluster_n) for each in outputs)
    clusters = combine("*", combine("*", down, mapping.count), combine("*", across, mapping.sections.count))
    room = combine("//", combine("*", MULTIPROCESSORS, config.resident), config.cluster)
    if mapping.groups or (mapping.scattered and config.persistent):
        clusters = combine("min", clusters, room)
    elif config.persistent:
        # The fewest blocks that need no more waves: the multiprocessors left over start the next launch.
        clusters = combine("cdiv", clusters, combine("max", combine("cdiv", clusters, room), 1))
    return combine("*", clusters, config.cluster)


def _constants(
    task: Task, mapping: GemmMapping, config: Config, deferred: int, fetched: Operand | None
) -> dict[str, int]:
    width = config.tile_n * config.cluster_n * mapping.sections.count
    whole = all(isinstance(each.columns, int) and each.columns % width == 0 for each in task.outputs)
    return {
        "PRODUCTS": config.traits.products,
        "SECTIONS": mapping.sections.count,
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
        "RAGGED": bool(epilogue_operands(task)) and not whole,
        "MAY_IDLE": mapping.may_idle,
        "X_TRANSPOSED": mapping.x_transposed,
        "W_TRANSPOSED": mapping.w_transposed,
        "W_CONSTANT": has_constant_w(task),
        "X_GIVEN": task.factors[0].role == "input",
        "X_BYTES": config.x_bytes,
        "W_BYTES": config.w_bytes,
        "STAGE_BYTES": config.stage_bytes,
        "WARP_STAGING_BYTES": config.warp_staging_bytes,
        "INBOX_OFFSET": config.inbox_offset,
        "STAGING_OFFSET": config.staging_offset,
        "BARRIER_OFFSET": config.barrier_offset,
        "SHARED_BYTES": config.shared_bytes,
    }


def _main_loop(code: KernelSource, task: Task, config: Config) -> str:
    (x, ws), traits = task.factors, config.traits
    code.declarations.append(wgmma(x.dtype, ws[0].dtype, config, traits.gathers))
    code.include(
        f"sm90/{'promoted' if traits.promoted else 'gathered' if traits.gathers else 'mainloop'}.cuh"
    )
    if traits.block_scaled:
        members = [code.parameter("const f32*", pointer(node.operand)) for node in task.anchors[0].args[2:]]
        members += map(code.integer, (combine("//", x.columns, ops.SCALE_BLOCK), task.output.columns))
        return f"PromotedLoop<BlockScales<{ops.SCALE_BLOCK}>>{{{{{', '.join(members)}}}}}"
    return (
        "PromotedLoop<Unscaled>{}"
        if traits.promoted
        else "GatheringLoop{}"
        if traits.gathers
        else "MainLoop{}"
    )


def _sum_type(task: Task) -> DType:
    return DType.F32 if task.factors[0].dtype.is_float else DType.I32


def _schedule(
    code: KernelSource, task: Task, mapping: GemmMapping, config: Config, wiring: Wiring, settings: Settings
) -> str:
    if mapping.groups:
        return wiring.schedule
    sections, widths = mapping.sections, [each.columns for each in task.outputs]
    if sections.count > 1:
        widths = [sections.count * sections.span(task.output.columns, config)]
    rows, columns = code.integer(mapping.rows), ", ".join(map(code.integer, widths))
    walk = settings["band"], settings["run"].bit_length() - 1, settings["backwards"]
    order = ", ".join(map(code.integer, walk))
    if len(task.outputs) > 1:
        code.include("sm90/siblings.cuh")
        grid = f"SiblingGrid<{len(task.outputs)}>({wiring.schedule}, {rows}, {{{columns}}}, {order})"
    else:
        grid = f"Grid({wiring.schedule}, {rows}, {columns}, {order}, {str(mapping.shares_w).lower()})"
    if sections.count > 1:
        grid = f"Sectioned({grid})"
    if names_in(mapping.rows).isdisjoint(task.device_dims):
        return grid
    return f"Trimmed({grid}, [&] {{ return {code.live(task, mapping.rows)}; }})"


def _destination(
    code: KernelSource,
    task: Task,
    mapping: GemmMapping,
    config: Config,
    settings: Settings,
    fetched: Operand | None,
) -> str:
    box = (config.piece, 16) if config.swapped else (16, config.piece)
    rows = None if mapping.scattered else mapping.rows
    *maps, fetched_map = (
        f"&{code.tensor_map(mapping.sections.output_map(matrix_map(operand, *box, rows=rows)))}"
        if operand and config.staged
        else "nullptr"
        for operand in (*task.outputs, fetched)
    )
    # Sums that are stored as they stand need no arithmetic, which for i32 would be f64's.
    as_summed = all(value in task.anchors for value in task.values) and task.output.dtype is _sum_type(task)
    stored = replace(task, outputs=tuple(map(mapping.sections.rows_of, task.outputs)))
    results = code.results(stored, _sum_type(task) if as_summed else task.real)
    pace, evict = (code.integer(settings[name]) for name in ("pace", "evict"))
    each = [
        f"Destination{{{result}, {own_map}, {fetched_map}, {pace}, {evict} != 0}}"
        for result, own_map in zip(results, maps, strict=True)
    ]
    return each[0] if len(each) == 1 else f"SiblingDestinations<{len(each)}>{{{{{', '.join(each)}}}}}"


def gemm_kernel(
    family: str,
    task: Task,
    mapping: GemmMapping,
    config: Config,
    settings: Settings,
    on_the_way: Callable[[KernelSource, str], str] = lambda code, destination: destination,
) -> KernelJob:
    """`on_the_way` may wrap the destination in one that does more with the epilogue's values."""
    fetched = _residual(task, mapping) if config.fetched else None
    code = KernelSource(
        family,
        "sm90/gemm.cuh",
        Element=task.factors[0].dtype,
        Sum=_sum_type(task),
        Fetched=fetched.dtype if fetched else DType.F16,
        **_constants(task, mapping, config, settings["deferred"], fetched),
    )
    wiring = mapping.wire(code, config)
    multiply = wiring.multiply or _main_loop(code, task, config)
    blocks = _blocks(task, mapping, config)
    scouts = combine("*", combine("min", blocks, 1), settings["scouts"])
    overlap = [code.integer(settings[name]) for name in ("early", "prefetch", "ahead")]
    overlap += [
        code.integer(scouts, "u32"),
        *(code.integer(settings[name]) for name in ("scouted", "trigger")),
    ]
    loader = f"Loader{{{wiring.x}, {wiring.w}, Overlap{{{', '.join(overlap)}}}}}"
    schedule = _schedule(code, task, mapping, config, wiring, settings)
    destination = on_the_way(code, _destination(code, task, mapping, config, settings, fetched))
    call = f"gemm({loader}, {schedule}, {multiply}, {destination}, {add_epilogue(code, task, fetched)})"
    job = code.finish(call, HOPPER, combine("+", blocks, scouts), config.threads, config.resident)
    launch = replace(job.launch, shared_bytes=config.shared_bytes, cluster=(config.cluster, 1, 1))
    return replace(job, launch=launch)
