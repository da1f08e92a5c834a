"""A model of a product's time on an H100, in a chain of overlapping launches.

Either the busiest multiprocessor bounds it, or device memory. It takes a smooth maximum of the two, each
with the start and the tail that the next launch cannot hide.
"""

from dataclasses import dataclass

from kimectl.families.costs import late_share, smooth_max
from kimectl.families.sm90.settings import takes_turns
from kimectl.families.sm90.shape import HOPPER, Shape
from kimectl.families.sm90.space import FEW_ROWS, Problem
from kimectl.sizes import ceil_div


@dataclass(frozen=True)
class Machine:
    """In bytes and microseconds, unless named otherwise. tests/tools/cost_model.py fits them."""

    memory_rate: float = 3.45e6
    cycles_rate: float = 1_650
    intake_bytes_a_cycle: float = 147
    l2_rate: float = 93.5e6
    least_step_cycles: float = 72.2
    load_latency: float = 0.452
    memory_latency: float = 0.435
    start: float = 1.22
    late_start: float = 0.291
    cluster_start: float = 0.073
    split_start: float = 0.0192
    split_rate: float = 24_900
    staged_rate: float = 98_900
    direct_rate: float = 33_000
    hidden_share: float = 0.787
    crowding: float = 0.284
    unbalanced_memory: float = 0.0128
    idle_memory: float = 0.69
    scattered_memory: float = 0.419
    shared_w_cost: float = 0.188
    sharpness: float = 4.67
    shared_rate: float = 328e6
    gathered_cost: float = 0.405
    crowded_intake: float = 0.44
    tile_start: float = 0.24
    pingpong_share: float = 0.8
    lone_warpgroup: float = 0.00285
    narrow_piece: float = 0.514
    cluster_crowding: float = 0.533
    idle_relief: float = 0.544
    shared_tile_cost: float = 0.0721
    piling: float = 0.722
    streaming_rate: float = 343_000
    memory_sharpness: float = 1.38
    late_memory: float = 0.207
    straddling_cost: float = 1.05
    late_rows: float = 0.469
    promotion_cycles: float = 1.94
    swapped_write: float = 2.75


H100 = Machine()


def usable_multiprocessors(cluster: int) -> int:
    """A cluster must fit one group of them. The groups differ from one H100 to the next; these are safe."""
    return HOPPER.multiprocessors if cluster <= 2 else (7 * (16 // cluster) + 8 // cluster) * cluster


def _step_cycles(problem: Problem, shape: Shape, machine: Machine, stage_bytes: float, busy: float) -> float:
    slabs = 2 * shape.sums * shape.team // shape.width
    # A narrow wgmma waits for shared memory, which gives 128 bytes a cycle, rather than for the tensor cores.
    multiply = 4 * slabs * max(shape.width / 2, 16 + shape.width / 4)
    least = machine.least_step_cycles
    if problem.form.promoted:
        least += (multiply / shape.team + machine.promotion_cycles * shape.sums) / shape.resident
    waiting = machine.load_latency * machine.cycles_rate / (shape.stages - 1)
    # Two multiprocessors share a path from L2.
    intake = stage_bytes / machine.intake_bytes_a_cycle * (1 + machine.crowded_intake * max(0, 2 * busy - 1))
    multiply *= 1 + machine.lone_warpgroup * (shape.team == 1) * 256 / shape.width / shape.stack
    return smooth_max(machine.sharpness, multiply, intake, waiting, least)


def microseconds(problem: Problem, shape: Shape, machine: Machine = H100) -> float:
    (down, across), form = problem.tiles(shape), problem.form
    blocks, steps = down * across * shape.split, ceil_div(problem.steps, shape.split)
    usable = usable_multiprocessors(shape.cluster)
    waves, slots = ceil_div(blocks, usable), usable * shape.resident
    late = late_share(blocks, slots)
    # Blocks that can share a multiprocessor sometimes do, while others idle.
    piled = shape.resident > 1 and not takes_turns(problem, shape)
    load = waves + machine.crowding * piled * min(1, blocks / usable) * (
        1 + machine.cluster_crowding * (shape.cluster > 1)
    )
    # Under the power limit, the others speed up while some idle.
    load -= min(machine.idle_relief, 1) * (waves - blocks / usable) * (waves > 1)

    rows = min(shape.tile_m, problem.m)
    x_bytes, w_bytes = rows * shape.x_bytes // shape.tile_m, form.products * shape.w_bytes
    outputs = shape.tile_m * shape.tile_n / shape.split
    write = form.output_bytes / (machine.staged_rate if shape.staged else machine.direct_rate)
    write *= machine.swapped_write if shape.swapped else 1 + machine.narrow_piece * (64 / shape.piece - 1)
    write += problem.operand_bytes / (machine.staged_rate if shape.fetched else machine.direct_rate)
    write *= outputs * rows / shape.tile_m
    math = outputs * problem.operations / 128 / machine.cycles_rate
    combine = 0.0
    if shape.split > 1:
        combine = machine.split_start + 4 * form.products * outputs * (shape.split - 1) / machine.split_rate
    if shape.pingpong:
        between = machine.pingpong_share * (write + math)
    elif shape.resident > 1:
        between = machine.hidden_share * (write + math + combine)
    else:
        between = write * (machine.hidden_share if shape.deferred_units else 1) + math + combine
        between += machine.tile_start if shape.persistent else machine.late_start
    x_load = x_bytes * (
        1 + machine.gathered_cost * problem.gathered + machine.straddling_cost * problem.straddles
    )
    cycles = _step_cycles(problem, shape, machine, x_load + w_bytes, min(1, blocks / usable))
    loop = load * steps * cycles / machine.cycles_rate
    loop *= 1 + machine.shared_tile_cost * (waves > 1 and not shape.pingpong)
    ends = machine.start + machine.late_start * late + machine.cluster_start * (shape.cluster > 1)
    ends += machine.late_rows * late * (problem.group_rows > FEW_ROWS)
    ends += (write + math) * (1 + shape.pingpong) + combine

    # Moving bytes takes power, for which the clock gives way.
    moving = (x_load / shape.cluster_n + w_bytes / shape.cluster_m) / machine.l2_rate
    moving += 2 * shape.sums * shape.team / shape.width * (64 + shape.width) * 128 / machine.shared_rate
    busy = loop + (waves - 1) * between + blocks * steps * moving + ends

    weights = problem.w_bytes * min(1, problem.row_tiles(shape))
    memory = (weights + problem.memory_bytes) / machine.memory_rate
    memory *= 1 + machine.unbalanced_memory * (waves > 1) * (waves * usable / blocks - 1)
    memory *= 1 + machine.shared_w_cost * min(1, max(0, problem.row_tiles(shape) - shape.cluster_m))
    # Launches that take a little over half the GPU stream far more slowly than those just under half.
    memory *= 1 + machine.scattered_memory * (2 * blocks >= slots) * max(0, 1 - blocks / slots) ** 2
    in_flight = min(blocks / max(1, problem.row_tiles(shape)), slots) * shape.stages * w_bytes
    streaming = min(
        usable,
        blocks / max(1, problem.row_tiles(shape)) / (1 + machine.piling * piled * (shape.resident - 1)),
    )
    waits = weights / in_flight * machine.memory_latency, weights / streaming / machine.streaming_rate
    memory = smooth_max(machine.memory_sharpness, memory, *waits)
    memory += ends * machine.idle_memory + machine.late_memory * late
    return smooth_max(machine.sharpness, busy, memory)
