"""The configurations worth considering for a product."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from kimectl.families.sm90.shape import HOPPER, Shape
from kimectl.sizes import ceil_div

_SPLITS = (2, 3, 4, 6, 8)
_TOKEN_TILES = (8, 16, 32, 48, 64, 96, 128)
_COLUMN_TILES = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
# (tile_m, warpgroups, pingpong)
_TEAMS = ((64, 1, 0), (128, 2, 0), (256, 2, 0), (64, 2, 1), (128, 2, 1))


@dataclass(frozen=True)
class Problem:
    """A product at one bucket, reduced to what its speed depends on."""

    m: int
    n: int
    k: int
    x_bytes: int  # in memory, where a convolution's windows overlap
    products: int
    stageable: bool
    output_bytes: int  # of an element
    operand_bytes: int  # that the epilogue reads for each element, not counting shared rows and columns
    operations: int  # the epilogue's instructions for each element, roughly
    may_split: bool

    @property
    def steps(self) -> int:
        return ceil_div(self.k, 64)

    def tiles(self, shape: Shape) -> tuple[int, int]:
        """Down and across, rounded up to whole clusters."""
        rows = ceil_div(self.m, shape.tile_m * shape.cluster_m) * shape.cluster_m
        return rows, ceil_div(self.n, shape.tile_n * shape.cluster_n) * shape.cluster_n


@cache
def _stream_shapes(products: int, stageable: bool) -> list[Shape]:
    shapes = (
        Shape(products, stageable, True, tokens, 64 * groups, groups, 0, split, 1, 1, split == 1, resident)
        for tokens, groups, split, resident in itertools.product(
            _TOKEN_TILES, (1, 2), (1, *_SPLITS), (1, 2, 3)
        )
    )
    return [shape for shape in shapes if shape.feasible]


@cache
def _tile_shapes(products: int, stageable: bool) -> list[Shape]:
    # (split, cluster_m, cluster_n, persistent)
    clusters = [(1, m, n, persistent) for m, n in ((1, 1), (2, 1), (1, 2)) for persistent in (0, 1)]
    clusters += [(split, 1, 1, 0) for split in _SPLITS]
    shapes = (
        Shape(products, stageable, False, rows, columns, groups, pingpong, *cluster, resident)
        for (rows, groups, pingpong), columns, cluster, resident in itertools.product(
            _TEAMS, _COLUMN_TILES, clusters, (1, 2)
        )
    )
    return [
        shape
        for shape in shapes
        if shape.feasible and (not shape.pingpong or (shape.persistent and shape.resident == 1))
    ]


def _splits_sensibly(problem: Problem, shape: Shape) -> bool:
    down, across = problem.tiles(shape)
    room = HOPPER.multiprocessors * (4 if shape.swapped else shape.resident)
    return shape.split == 1 or (
        problem.may_split and problem.steps >= 2 * shape.split and down * across * shape.split <= room
    )


def stream_shapes(problem: Problem) -> Iterator[Shape]:
    """Swapped operands, for few rows: the smallest token tile that covers them in one, two or four."""
    wanted = {
        min((tile for tile in _TOKEN_TILES if tile * parts >= problem.m), default=0) for parts in (1, 2, 4)
    }
    for shape in _stream_shapes(problem.products, problem.stageable):
        if shape.tile_m in wanted and problem.m <= 256 and _splits_sensibly(problem, shape):
            yield shape


def tile_shapes(problem: Problem) -> Iterator[Shape]:
    for shape in _tile_shapes(problem.products, problem.stageable):
        down, across = problem.tiles(shape)
        several_waves = down * across > HOPPER.multiprocessors * shape.resident
        # Neither a whole warpgroup nor a whole block of a cluster should have nothing to do.
        useful = shape.tile_m * shape.cluster_m < 2 * max(problem.m, 33)
        useful &= shape.tile_n * shape.cluster_n < 2 * max(problem.n, 9)
        if useful and shape.persistent == several_waves and _splits_sensibly(problem, shape):
            yield shape
