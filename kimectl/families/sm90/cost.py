"""A model of a product's time on an H100, in a chain of overlapping launches.

Either the busiest multiprocessor bounds it, or device memory. It takes a smooth maximum of the two, each
with the start and the tail that the next launch cannot hide.
"""

from dataclasses import dataclass

from kimectl.families.sm90.shape import HOPPER, Shape
from kimectl.families.sm90.space import Problem
from kimectl.sizes import ceil_div


@dataclass(frozen=True)
class Machine:
    """In bytes and microseconds, unless named otherwise. tests/tools/cost_model.py fits them."""

    memory_rate: float = 3.2e6
    cycles_rate: float = 1990
    intake_bytes_a_cycle: float = 103
    l2_rate: float = 57.3e6
    least_step_cycles: float = 176
    load_latency: float = 0.399
    memory_latency: float = 1.35
    start: float = 0.932
    late_start: float = 0.859
    cluster_start: float = 0.203
    split_start: float = 0.0985
    split_rate: float = 19500
    staged_rate: float = 55600
    direct_rate: float = 14000
    hidden_share: float = 0.543
    crowding: float = 0.105
    unbalanced_memory: float = 0.217
    idle_memory: float = 0.908
    scattered_memory: float = 0.261
    shared_w_cost: float = 0.243
    sharpness: float = 5.5
    promotion_cycles: float = 2
    swapped_write: float = 1.5


H100 = Machine()


def _smooth_max(sharpness: float, *times: float) -> float:
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def _step_cycles(problem: Problem, shape: Shape, machine: Machine, stage_bytes: float) -> float:
    slabs = 2 * shape.sums * shape.team // shape.width
    # A narrow wgmma waits for shared memory, which gives 128 bytes a cycle, rather than for the tensor cores.
    multiply = 4 * slabs * max(shape.width / 2, 16 + shape.width / 4)
    least = machine.least_step_cycles
    if problem.form.promoted:
        least += (multiply / shape.team + machine.promotion_cycles * shape.sums) / shape.resident
    waiting = machine.load_latency * machine.cycles_rate / (shape.stages - 1)
    intake = stage_bytes / machine.intake_bytes_a_cycle
    return _smooth_max(machine.sharpness, multiply, intake, waiting, least)


def microseconds(problem: Problem, shape: Shape, machine: Machine = H100) -> float:
    (down, across), form = problem.tiles(shape), problem.form
    blocks, steps = down * across * shape.split, ceil_div(problem.steps, shape.split)
    # A cluster must fit one group of 16 or 18 multiprocessors, which strands a few.
    usable = HOPPER.multiprocessors if shape.cluster <= 2 else 120 // shape.cluster * shape.cluster
    waves, slots = ceil_div(blocks, usable), usable * shape.resident
    # The share of the next launch's blocks that must wait for these to end.
    late = min(1, max(0, 2 - slots / blocks))
    # Blocks that can share a multiprocessor sometimes do, while others idle.
    load = waves + machine.crowding * (shape.resident > 1) * min(1, blocks / usable)

    rows = min(shape.tile_m, problem.m)
    x_bytes, w_bytes = rows * shape.x_bytes // shape.tile_m, form.products * shape.w_bytes
    outputs = shape.tile_m * shape.tile_n / shape.split
    write = form.output_bytes / (machine.staged_rate if shape.staged else machine.direct_rate)
    write *= machine.swapped_write if shape.swapped else 1
    write += problem.operand_bytes / (machine.staged_rate if shape.fetched else machine.direct_rate)
    write *= outputs * rows / shape.tile_m
    math = outputs * problem.operations / 128 / machine.cycles_rate
    combine = 0.0
    if shape.split > 1:
        combine = machine.split_start + 4 * form.products * outputs * (shape.split - 1) / machine.split_rate
    if shape.pingpong or shape.resident > 1:
        between = machine.hidden_share * (write + math + combine)
    else:
        between = write * (machine.hidden_share if shape.deferred_units else 1) + math + combine
        between += machine.late_start * (not shape.persistent)
    loop = load * steps * _step_cycles(problem, shape, machine, x_bytes + w_bytes) / machine.cycles_rate
    ends = machine.start + machine.late_start * late + machine.cluster_start * (shape.cluster > 1)
    ends += (write + math) * (1 + shape.pingpong) + combine

    l2 = blocks * steps * (x_bytes / shape.cluster_n + w_bytes / shape.cluster_m) / machine.l2_rate
    busy = loop + (waves - 1) * between + l2 + ends

    weights = problem.w_bytes * min(1, problem.row_tiles(shape))
    memory = (weights + problem.memory_bytes) / machine.memory_rate
    memory *= 1 + machine.unbalanced_memory * (waves > 1) * (waves * usable / blocks - 1)
    memory *= 1 + machine.shared_w_cost * min(1, max(0, problem.row_tiles(shape) - shape.cluster_m))
    # Launches that take a little over half the GPU stream far more slowly than those just under half.
    memory *= 1 + machine.scattered_memory * (2 * blocks >= slots) * max(0, 1 - blocks / slots) ** 2
    in_flight = min(blocks / max(1, problem.row_tiles(shape)), slots) * shape.stages * w_bytes
    memory = _smooth_max(machine.sharpness, memory, weights / in_flight * machine.memory_latency)
    memory += ends * machine.idle_memory
    return _smooth_max(machine.sharpness, busy, memory)
