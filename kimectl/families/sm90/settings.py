"""A configuration's settings that need no other kernel: its tile order, and how it overlaps its neighbours.

kernels/sm90/grid.cuh, loader.cuh and staging.cuh explain each.
"""

import math

from kimectl.base.sizes import ceil_div
from kimectl.families.sm90.config import CHOSEN, HOPPER, ROW_BYTES, Config
from kimectl.families.sm90.space import FEW_ROWS, Problem
from kimectl.families.task import Settings

HINTS = ("early", "prefetch", "ahead", "trigger")
_BAND_ROWS = 2048
_PREFETCH_BYTES = 3 << 20
_L2_BYTES = 50 << 20
_MOST_SCOUTS = 8
_LARGE_TILE = 128 * 96  # from which a step takes longer to multiply than to load
_LONG_START_STEPS = 200  # in all of a block's tiles, beyond which its start no longer matters
_FLOPS_A_NANOSECOND = 7000  # on one multiprocessor, where a stage is 64 deep
_LONGEST_PAUSE = 2000


def _prefetch_steps(problem: Problem, config: Config, budget: int) -> int:
    """The steps that bring about `budget` bytes of weights into L2."""
    leaders = min(problem.tiles(config)[1] * config.split, HOPPER.multiprocessors * config.resident)
    steps = budget // (leaders * config.traits.products * config.w_bytes)
    useful = problem.constant and not problem.traits.groups
    return useful * max(0, min(steps, ceil_div(problem.steps, config.split) - config.stages))


def _band(problem: Problem, config: Config, rows: int) -> int:
    """About `rows` rows, in bands of equal height."""
    down = ceil_div(problem.m, config.tile_m * config.cluster_m)
    return ceil_div(down, ceil_div(down * config.tile_m * config.cluster_m, rows))


def _run(problem: Problem, config: Config) -> int:
    """Sections share neither x nor w, so a run stays in one. A band's sections still meet in L2."""
    if problem.sections > 1:
        return math.gcd(ceil_div(problem.section_n, config.tile_n * config.cluster_n), 8)
    return 8 if config.cluster_m > 1 else 4 if config.cluster == 1 else 1


def _pace(problem: Problem, config: Config) -> int:
    """Nanoseconds between bursts, which spread a tile's stores over a third of the other's main loop."""
    if not (config.pingpong and config.staged) or problem.steps < 8 or problem.operations > 12:
        return 0
    loop = 128 * 128 * config.sums * problem.steps // _FLOPS_A_NANOSECOND
    return min(_LONGEST_PAUSE, loop // 3 // ceil_div(config.units, config.burst_units))


def takes_turns(problem: Problem, config: Config) -> bool:
    """Whether each multiprocessor is to hold one block of this launch, and one of the next.

    With few rows it is better that launches pile up, since all of them then stream their weights.
    """
    most, paired = HOPPER.multiprocessors, config.resident == 2 and config.cluster == 1
    return paired and problem.m > FEW_ROWS and most // 2 < problem.blocks(config) <= most


def first_settings(problem: Problem, config: Config) -> Settings:
    (down, across), many_rows = problem.tiles(config), problem.group_rows > FEW_ROWS
    starts_late = 2 * down * across * config.split > HOPPER.multiprocessors * config.resident
    quick_x = problem.row_alignment == ROW_BYTES
    hurried = (
        many_rows and starts_late and config.tile_m * config.tile_n * config.traits.products >= _LARGE_TILE
    )
    turns = takes_turns(problem, config)
    ahead = 2 if hurried or turns else min(4 * across, problem.steps)
    return {name: int(getattr(config, name)) for name in CHOSEN} | {
        "deferred": config.deferred_units,
        "band": _band(problem, config, _BAND_ROWS),
        "run": _run(problem, config),
        "backwards": 0,
        "early": 2 if hurried and quick_x else config.stages,
        # With more rows, memory has time to spare and a prefetch only delays x.
        "prefetch": _prefetch_steps(problem, config, _PREFETCH_BYTES * (problem.m <= FEW_ROWS)),
        "ahead": 0 if problem.follows or problem.traits.groups else ahead,
        "scouts": 0,
        "scouted": 0,
        "trigger": int(turns),
        "pace": _pace(problem, config),
        "evict": 0,
    }


def _starts(problem: Problem, config: Config) -> list[Settings]:
    blocks = problem.blocks(config)
    sizes = (0, 2, 4, 7) if problem.m <= 4 * FEW_ROWS else ()
    changes: list[Settings] = [{"prefetch": _prefetch_steps(problem, config, size << 20)} for size in sizes]
    if blocks * problem.steps > _LONG_START_STEPS * HOPPER.multiprocessors * config.split:
        return changes
    changes += [{"early": steps} for steps in (1, 2, config.stages) if problem.m > FEW_ROWS]
    changes += [{"trigger": trigger} for trigger in (0, 1, 2) if config.resident > 1]
    if not problem.follows and not problem.gathered:
        changes += [{"ahead": steps} for steps in (0, 2, problem.steps)]
    spare = min(HOPPER.multiprocessors - blocks, _MOST_SCOUTS) // config.cluster * config.cluster
    if spare > 0 and 2 * blocks > HOPPER.multiprocessors and problem.m > FEW_ROWS:
        changes += [{"scouts": spare, "scouted": steps} for steps in (4, 8)]
    return changes


def _orders(problem: Problem, config: Config) -> list[Settings]:
    changes: list[Settings] = []
    if min(problem.row_tiles(config) / config.cluster_m, problem.tiles(config)[1] / config.cluster_n) > 1:
        changes += [{"run": run} for run in (1, 4, 16) if config.cluster_n == 1]
        changes += [{"band": _band(problem, config, rows)} for rows in (512, 4096) if config.persistent]
    if problem.follows and problem.memory_bytes > _L2_BYTES // 2:
        changes.append({"backwards": 1})
    return changes


def other_settings(problem: Problem, config: Config, settings: Settings) -> list[Settings]:
    """Those that differ from `settings` in one respect."""
    changes: list[Settings] = [{"deferred": 0}, {"pace": 0}]
    if not problem.traits.groups:
        changes += _starts(problem, config) + _orders(problem, config)
    if config.staged and problem.memory_bytes + problem.w_bytes > _L2_BYTES:
        changes.append({"evict": 1})
    return [{**settings, **change} for change in changes]
