"""The configurations worth considering for a product."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

from kimectl.base.sizes import ceil_div
from kimectl.families.sm90.config import HOPPER, Config, Traits

_SPLITS = (2, 3, 4, 6, 8)
_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
# (the tile's side along the slabs, warpgroups, pingpong)
_TEAMS = ((64, 1, 0), (128, 2, 0), (192, 3, 0), (256, 2, 0), (64, 2, 1), (128, 2, 1))
# (split, cluster_m, cluster_n, persistent)
_CLUSTERS = (
    *((1, down, across, persistent) for down, across in ((1, 1), (2, 1), (1, 2)) for persistent in (0, 1)),
    *((1, down, across, 0) for down, across in ((4, 1), (1, 4))),
    *((split, 1, 1, 0) for split in _SPLITS),
)
# Up to this many rows a swapped tile streams weights, and its small output is stored directly.
FEW_ROWS = 128


@dataclass(frozen=True)
class Problem:
    """A product at one bucket, reduced to what its speed depends on."""

    traits: Traits
    m: int  # of one matrix of a series, or of all groups together
    n: int
    steps: int
    count: int  # matrices
    memory_bytes: int  # the least that it must move, w apart
    w_bytes: int
    constant: bool  # w can be loaded before the previous kernel ends
    follows: bool  # an earlier launch writes x
    row_alignment: int  # of x, in bytes, up to a cache line's 128
    gathered: bool  # through im2col
    operand_bytes: int  # that the epilogue reads for each element, not counting shared rows and columns
    operations: int  # the epilogue's instructions for each element, roughly
    may_split: bool
    siblings: tuple[int, ...] = ()  # the columns of each output, if there are several
    # Of a grouped convolution, as in sections.py.
    sections: int = 1
    quarters: int = 4
    paired: bool = False

    @property
    def section_n(self) -> int:
        return self.n // self.sections

    @property
    def group_rows(self) -> float:
        return self.m / (self.traits.groups or 1)

    def row_tiles(self, config: Config) -> float:
        """Of one matrix, in whole clusters; of a group, their mean when rows are routed at random."""
        if not self.traits.groups:
            return ceil_div(self.m, config.tile_m * config.cluster_m) * config.cluster_m
        return _routed_tiles(self.group_rows, config.tile_m)

    def tiles(self, config: Config) -> tuple[int, int]:
        """Down all the matrices, and across."""
        down = math.ceil(self.row_tiles(config) * (self.traits.groups or self.count))
        width = config.tile_n * config.cluster_n
        across = sum(ceil_div(n, width) for n in self.siblings or (self.section_n,))
        return down, across * self.sections * config.cluster_n

    def blocks(self, config: Config) -> int:
        """If each took one tile."""
        down, across = self.tiles(config)
        return down * across * config.split


@cache
def _routed_tiles(mean: float, tile: int) -> float:
    if mean > 64 * tile:
        return mean / tile + 0.5
    rows = NormalDist(mean, math.sqrt(mean))
    further = range(tile, int(mean + 6 * rows.stdev) + 1, tile)
    return 1 - math.exp(-mean) + sum(1 - rows.cdf(edge + 0.5) for edge in further)


def _stores(traits: Traits, swapped: bool, width: int) -> Iterable[tuple[int, int]]:
    """(staged, fetched)"""
    direct = [(0, 0)] if not traits.stageable or (swapped and width <= FEW_ROWS) else []
    staging = traits.stageable and not (swapped and width < 48)
    return direct + [(1, fetched) for fetched in range(1 + traits.fetchable) if staging]


def _suits(config: Config) -> bool:
    traits = config.traits
    if config.pingpong and (not config.persistent or config.resident > 1 or traits.promoted):
        return False
    if traits.groups and (not config.persistent or config.cluster_m > 1):
        return False
    if traits.gathers and (traits.x_transposed, traits.w_transposed) != (not config.swapped, config.swapped):
        return False
    if traits.block_scaled and 128 % config.tile_n:
        return False
    if config.cluster_m * config.cluster_n > 2 and config.resident > 1:
        return False
    if config.resident > 2 and not (config.swapped and config.tile_m <= FEW_ROWS):
        return False
    x_rows, w_rows = config.tile_m / config.cluster_n, config.tile_n / config.cluster_m
    return not (x_rows % (64 if traits.x_transposed else 8) or w_rows % (64 if traits.w_transposed else 8))


@cache
def _shapes(traits: Traits, swapped: bool, team: tuple[int, int, int], width: int) -> list[Config]:
    """Those of one tile. They are made only once a problem has a use for that tile."""
    tall, warpgroups, pingpong = team
    rows, columns = (width, tall) if swapped else (tall, width)
    configs = (
        Config(traits, swapped, rows, columns, warpgroups, pingpong, *cluster, resident, *store)
        for cluster, resident, store in itertools.product(
            _CLUSTERS, (1, 2, 3), _stores(traits, swapped, width)
        )
    )
    return list(filter(_suits, configs))


def _heights(problem: Problem) -> set[int]:
    """The token tiles worth swapping for. For few rows, the smallest that cover them in 1 to 4."""
    if problem.traits.groups or problem.m > 2 * FEW_ROWS:
        return {tile for tile in (8, *_WIDTHS) if problem.group_rows / 4 <= tile or tile >= 48}
    fitting = [tile for tile in (8, *_WIDTHS) if not problem.traits.x_transposed or tile % 64 == 0]
    return {min(tile for tile in fitting if tile * parts >= problem.m) for parts in (1, 2, 3, 4)}


def _spans(problem: Problem, swapped: bool) -> tuple[float, int]:
    """The rows and the columns at which a cluster's tiles are too large.

    Neither a whole warpgroup nor a whole block of a cluster should have nothing to do.
    """
    traits = problem.traits
    least_rows = 33 if traits.x_transposed or not swapped else 9
    least_columns = 33 if traits.w_transposed else 64 if swapped else 9
    rows = 2 * problem.group_rows + 8 if traits.groups else problem.m
    return 2 * max(rows, least_rows), 2 * max(problem.section_n, least_columns)


def is_useful(problem: Problem, config: Config) -> bool:
    within = _is_within(config, *_spans(problem, config.swapped))
    return within and _fills_the_gpu(problem, config, math.prod(problem.tiles(config)))


def _is_within(config: Config, rows: float, columns: int) -> bool:
    return config.tile_m * config.cluster_m < rows and config.tile_n * config.cluster_n < columns


def _fills_the_gpu(problem: Problem, config: Config, tiles: int) -> bool:
    if config.split > 1:
        room = HOPPER.multiprocessors * (4 if config.swapped and problem.m <= 256 else config.resident)
        return problem.may_split and problem.steps >= 2 * config.split and tiles * config.split <= room
    if config.cluster_m * config.cluster_n > 2:
        return tiles <= HOPPER.multiprocessors
    several_waves = tiles > HOPPER.multiprocessors * config.resident
    return bool(problem.traits.groups) or config.persistent == several_waves


def configs_for(problem: Problem, swapped: bool, tile: tuple[int, int] | None = None) -> Iterator[Config]:
    """All, or those of one `tile`. The cheaper tests come first, since every compile makes thousands."""
    widths = sorted(_heights(problem)) if swapped else _WIDTHS
    rows, columns = _spans(problem, swapped)
    for team, width in itertools.product(_TEAMS, widths):
        tile_m, tile_n = (width, team[0]) if swapped else (team[0], width)
        if tile_m >= rows or tile_n >= columns or tile not in (None, (tile_m, tile_n)):
            continue
        if problem.paired and (swapped or tile_n != problem.section_n):
            continue
        tiles: dict[tuple[int, int], int] = {}  # by the cluster's sides
        for config in _shapes(problem.traits, swapped, team, width):
            if not _is_within(config, rows, columns):
                continue
            if (sides := (config.cluster_m, config.cluster_n)) not in tiles:
                tiles[sides] = math.prod(problem.tiles(config))
            if _fills_the_gpu(problem, config, tiles[sides]) and config.feasible:
                yield config
