"""A model of the portable kernel's time, from the rates that an H100 sustains. It only ranks."""

from kimectl.base.sizes import ceil_div
from kimectl.base.targets import Target
from kimectl.families.costs import late_share, smooth_max
from kimectl.families.portable.config import PortableConfig
from kimectl.families.portable.problem import Extents, PortableProblem
from kimectl.ir.operand import TILE_BYTES

_CYCLES_A_MICROSECOND = 1700
# For one multiprocessor, in a cycle.
_SHARED_BYTES, _INTAKE_BYTES, _MEMORY_BYTES, _OUTPUTS = 100, 56, 13, 10
_MMA_BYTES = 2400  # multiply-adds times the bytes of an element
_FMA_RATE = 110
# In cycles.
_LEAST_STEP, _LOAD_LATENCY, _START = 170, 1200, 1800
_COPY_ISSUE = 10  # for one copy of one warp
_SHARPNESS = 4


def _step_cycles(problem: PortableProblem, config: PortableConfig, together: int) -> float:
    """For one step of each of the teams of the blocks that run together on a multiprocessor."""
    together *= config.split
    warps, stage = config.team_threads // 32, config.stage_bytes(problem)
    terms = config.tile_m * problem.products * config.tile_n * TILE_BYTES / problem.element_bytes
    rate = _MMA_BYTES / problem.element_bytes if problem.core == "mma" else _FMA_RATE
    # A scheduler with one warp idles whenever that warp waits, and one with none always does.
    busy = min(1, together * warps / 4) * (1 if together * warps >= 8 else 0.85)
    reads = warps * sum(config.warp_lines(problem)) * TILE_BYTES * (1 if problem.core == "mma" else 2)
    copies = stage / min(problem.x.access, problem.w.access) / config.team_threads
    return smooth_max(
        _SHARPNESS,
        together * terms / rate / busy,
        together * (reads + stage) / _SHARED_BYTES,
        together * stage / _INTAKE_BYTES,
        _LOAD_LATENCY / (config.stages - 1.5),
        _LEAST_STEP + _COPY_ISSUE * copies,
    )


def microseconds(problem: PortableProblem, extents: Extents, config: PortableConfig, target: Target) -> float:
    blocks = extents.batch * ceil_div(extents.m, config.tile_m) * ceil_div(extents.n, config.tile_n)
    waves = ceil_div(blocks, target.multiprocessors)
    rounds, rest = divmod(waves, config.resident)
    loop = rounds * _step_cycles(problem, config, config.resident)
    loop += _step_cycles(problem, config, rest) if rest else 0
    if waves == 1 and config.resident > 1 and target.overlaps_launches:
        # Blocks that start beside the previous launch's sometimes share a multiprocessor, while others idle.
        loop += 0.3 * blocks / target.multiprocessors * (_step_cycles(problem, config, 2) - loop)
    # A block's start and its epilogue hide behind its neighbours' main loops.
    ends = _START + min(config.tile_m, extents.m) * problem.products * config.tile_n * config.split / _OUTPUTS
    exposed = ends * (1 + (waves - 1) / config.resident**2)
    slots = target.multiprocessors * config.resident * target.overlaps_launches
    memory = extents.bytes / (_MEMORY_BYTES * target.multiprocessors) + ends
    cycles = smooth_max(
        _SHARPNESS, loop * ceil_div(extents.steps, config.split) + exposed, memory
    ) + _START * late_share(blocks, slots)
    return cycles / _CYCLES_A_MICROSECOND
