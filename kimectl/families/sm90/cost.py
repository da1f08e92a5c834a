"""A model of a product's time on an H100, in a chain of overlapping launches.

Either the busiest multiprocessor bounds it, or device memory. It takes a smooth maximum of the two, each
with the start and the tail that the next launch cannot hide.
"""

from dataclasses import dataclass

from kimectl.families.costs import late_share, smooth_max
from kimectl.families.sm90.settings import takes_turns
from kimectl.families.sm90.shape import HOPPER, Shape
from kimectl.families.sm90.space import Problem
from kimectl.sizes import ceil_div


@dataclass(frozen=True)
class Machine:
    """In bytes and microseconds, unless named otherwise. tests/tools/cost_model.py fits them."""

    memory_rate: float = 3.25e06
    cycles_rate: float = 1.89e03
    intake_bytes_a_cycle: float = 119
    l2_rate: float = 6.46e07
    least_step_cycles: float = 101
    load_latency: float = 0.33
    memory_latency: float = 0.85
    start: float = 0.989
    late_start: float = 1.1
    cluster_start: float = 0.102
    split_start: float = 0.0892
    split_rate: float = 2.28e04
    staged_rate: float = 7.93e04
    direct_rate: float = 2.44e04
    hidden_share: float = 0.947
    crowding: float = 0.105
    unbalanced_memory: float = 0.0655
    idle_memory: float = 1.08
    scattered_memory: float = 0.248
    shared_w_cost: float = 0.181
    sharpness: float = 5.33
    orderly_crowding: float = 0.02
    shared_rate: float = 2.72e08
    gathered_cost: float = 0.111
    crowded_intake: float = 0.245
    tile_start: float = 0.0801
    pingpong_share: float = 0.782
    lone_warpgroup: float = 0.00744
    narrow_piece: float = 0.244
    x_cost: float = 0.0281
    promotion_cycles: float = 2.26
    swapped_write: float = 2.01


H100 = Machine()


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
    # A cluster must fit one group of 16 or 18 multiprocessors, which strands a few.
    usable = HOPPER.multiprocessors if shape.cluster <= 2 else 120 // shape.cluster * shape.cluster
    waves, slots = ceil_div(blocks, usable), usable * shape.resident
    late = late_share(blocks, slots)
    # Blocks that can share a multiprocessor sometimes do, while others idle.
    crowding = machine.orderly_crowding if takes_turns(problem, shape) else machine.crowding
    load = waves + crowding * (shape.resident > 1) * min(1, blocks / usable)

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
    x_load = x_bytes * (1 + (machine.gathered_cost if problem.gathered else machine.x_cost))
    cycles = _step_cycles(problem, shape, machine, x_load + w_bytes, min(1, blocks / usable))
    loop = load * steps * cycles / machine.cycles_rate
    ends = machine.start + machine.late_start * late + machine.cluster_start * (shape.cluster > 1)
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
    memory = smooth_max(machine.sharpness, memory, weights / in_flight * machine.memory_latency)
    memory += ends * machine.idle_memory
    return smooth_max(machine.sharpness, busy, memory)
