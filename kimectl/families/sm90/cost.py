"""A model of a product's time on an H100."""

from kimectl.families.sm90.shape import HOPPER, ROW_BYTES, Shape
from kimectl.families.sm90.space import Problem
from kimectl.sizes import ceil_div


def microseconds(problem: Problem, shape: Shape) -> float:
    down, across = problem.tiles(shape)
    blocks = down * across * shape.split
    usable = HOPPER.multiprocessors - (0 if shape.cluster <= 2 else shape.cluster)
    waves = ceil_div(blocks, usable)
    steps = ceil_div(problem.steps, shape.split)
    slabs = shape.sums * shape.team * 2 // shape.width
    multiply = slabs * 4 * max(shape.width / 2, 16 + shape.width / 4)
    x_bytes, w_bytes = min(shape.tile_m, problem.m) * ROW_BYTES, shape.products * shape.tile_n * ROW_BYTES
    step = max(multiply, (x_bytes + w_bytes) / 80, 1400 / (shape.stages - 1), 190)
    write = (
        shape.tile_m
        * shape.tile_n
        * (problem.operations / 128 + (0.04 if shape.staged else 0.1))
        / shape.split
    )
    hidden = shape.pingpong or shape.resident > 1
    combine = (shape.split > 1) * (900 + shape.sums * 512 * shape.team / 18)
    tail = (write + combine) / 1750 + 1.3
    compute = (waves * steps * step + (waves - 1) * write * (0.1 if hidden else 1)) / 1750
    l2 = blocks * steps * (x_bytes / shape.cluster_n + w_bytes / shape.cluster_m) / 9e6
    memory = 2 * (problem.k * (problem.m + problem.n * problem.products) + problem.m * problem.n) / 3.1e6
    busy = (compute**6 + l2**6) ** (1 / 6) + tail + 0.1 * l2
    return float(
        (busy**6 + (memory + tail * (0.3 if shape.resident > 1 or blocks < 100 else 0.7)) ** 6) ** (1 / 6)
    )
