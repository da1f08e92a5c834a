"""Attention for a few queries of each sequence: the configurations of kernels/attention/split.cuh."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache

from kimectl.base.sizes import ceil_div, combine, resolve
from kimectl.base.targets import Target
from kimectl.families.attention.heads import Heads
from kimectl.families.attention.operands import RESERVED_BYTES, Attention
from kimectl.families.codegen.source import pointer
from kimectl.families.costs import smooth_max
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops

_ROWS = 16  # of a tile
# With a cache, a step of more tokens than this suits the kernel only if each can have its own sequence.
_FEW_TOKENS = 64
_LIKELY_KEYS = (128, 1024, 8192)  # a bucket does not say how full the cache is
_PART_BYTES = 32  # that a block sends for four outputs
_BYTES_A_MICROSECOND, _MEMORY_LATENCY, _WAVE_GAP = 3.1e6, 1.4, 3.3


def _group(attention: Attention) -> int:
    """The heads in a tile."""
    sharing = attention.heads // attention.kv_heads
    return max(count for count in range(1, _ROWS + 1) if sharing % count == 0)


def _heads(task: Task, attention: Attention) -> Heads | None:
    q, cache = task.value.args[:2]
    if cache.op is ops.APPEND:
        return Heads.of(q, *cache.args[1:3])
    return Heads.unchanged(attention.operands["q"]) if q.source else None


@dataclass(frozen=True)
class Problem:
    tiles: int
    heads: int  # the tiles of one sequence
    keys: tuple[int, ...]
    padded_size: int
    page: int
    new_tokens: int  # the most that it appends to one sequence
    target: Target


@dataclass(frozen=True)
class Config:
    tile_n: int
    warps: int
    stages: int
    split: int
    grain: int
    trigger: int

    def shared_bytes(self, padded_size: int) -> int:
        return 2 * padded_size * (_ROWS + 2 * self.warps * self.stages * self.tile_n)

    def most_bytes(self, problem: Problem) -> int:
        """With a full inbox, and the scratch of a norm."""
        inbox = _ROWS * problem.padded_size // 4 * _PART_BYTES * (self.split > 1)
        return self.shared_bytes(problem.padded_size) + inbox + 512 * self.warps + 1024

    def resident(self, problem: Problem) -> int:
        held = self.most_bytes(problem) + RESERVED_BYTES
        registers = 32 * self.warps * min(3 * problem.padded_size // 4 + 76, 256)
        return min(problem.target.multiprocessor_shared_bytes // held, 65536 // registers)

    def fits(self, problem: Problem) -> bool:
        reaches = problem.new_tokens <= (self.warps * self.stages - 1) * self.tile_n
        room = self.most_bytes(problem) <= problem.target.block_shared_bytes
        # Some Hopper GPUs have no 16 multiprocessors that can form a cluster.
        placed = self.resident(problem) > (self.split > 8)
        return reaches and room and placed and problem.page % self.tile_n == 0


def _configs(problem: Problem) -> Iterator[Config]:
    target = problem.target
    splits = (1, 2, 4, 8, 16) if target.capability == (9, 0) else (1,)
    for keys, warps, stages, split in itertools.product((16, 32), (4, 8), (2, 3), splits):
        config = Config(keys, warps, stages, split, grain=2, trigger=int(problem.new_tokens > 0))
        useful = split == 1 or (
            problem.tiles * split <= 4 * target.multiprocessors
            and max(problem.keys) > keys * warps * split // 2
        )
        if useful and config.fits(problem):
            yield config


def _microseconds(problem: Problem, config: Config, keys: int) -> float:
    blocks, multiprocessors = ceil_div(keys, config.tile_n), problem.target.multiprocessors
    parts = min(ceil_div(blocks, config.warps * config.grain), config.split)
    steps, busy = ceil_div(blocks, parts * config.warps), problem.tiles * parts
    waves = ceil_div(busy, multiprocessors * config.resident(problem))
    crowd = min(ceil_div(busy, multiprocessors), config.resident(problem)) * config.warps / 4
    step = 0.08 + config.tile_n * problem.padded_size / 12000 * max(1, 0.7 * crowd)
    serial = waves * (1.5 + steps * max(step, _MEMORY_LATENCY / config.stages * (steps > config.stages)))
    memory = 4 * problem.tiles * keys * problem.padded_size / _BYTES_A_MICROSECOND
    if problem.tiles > multiprocessors:  # blocks that pile up three deep finish unevenly
        memory *= 1 + 0.02 * (config.resident(problem) > 2)
    if parts > 1:  # a cluster starts only once all its places are free, so memory idles between waves
        memory += _WAVE_GAP * (waves - 1)
    # In a model, more warps with short rings did better than fewer with long ones.
    room = config.stages * config.tile_n * problem.padded_size / 1e4 * bool(problem.page)
    return 1 + smooth_max(4, serial, memory) + 0.7 * (parts > 1) + 0.8 * (config.split > 8) + room


@lru_cache(maxsize=256)
def _scored(problem: Problem) -> list[tuple[float, Settings]]:
    """A bucket with a cache also serves steps of far fewer sequences."""
    emptier = [replace(problem, tiles=max(problem.tiles // 4, problem.heads))] if problem.page else []
    likely = list(itertools.product([problem, *emptier], problem.keys))
    return [
        (
            statistics.geometric_mean(_microseconds(each, config, keys) for each, keys in likely),
            asdict(config),
        )
        for config in _configs(problem)
    ]


def _problem(task: Task, dims: Dims, target: Target) -> Problem | None:
    if task.value.op not in ops.ATTENTIONS or task.invariant:
        return None
    attention = Attention.of(task)
    sequences, queries, keys = resolve((attention.sequences, attention.queries, attention.keys), dims)
    group, appends = _group(attention), len(task.outputs) > 1
    if attention.page:
        suits = queries <= (_FEW_TOKENS if appends else max(_FEW_TOKENS, sequences))
    else:
        suits = not attention.packed and queries * group <= _ROWS
    suits = suits and attention.suits_tensor_cores and not attention.reads_extras and attention.size % 16 == 0
    if not (suits and _heads(task, attention)):
        return None
    if attention.page:
        sequences = max(min(sequences, queries), ceil_div(queries, _ROWS // group))
    seen = keys if attention.options.left is None else min(keys, attention.options.left + 1)
    likely = tuple(max(min(each, seen), 1) for each in (_LIKELY_KEYS if attention.page else (keys,)))
    heads = attention.heads // group
    return Problem(
        max(sequences, 1) * heads,
        heads,
        likely,
        attention.padded_size,
        attention.page,
        queries * appends,
        target,
    )


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    problem = _problem(task, dims, target)
    return _scored(problem) if problem else []


def _variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    changes = [{"grain": grain} for grain in (1, 2, 4) if settings["split"] > 1]
    changes += [{"trigger": trigger} for trigger in (0, 1, 2) if len(task.outputs) > 1]
    return [changed for change in changes if (changed := {**settings, **change}) != settings]


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    attention, config = Attention.of(task), Config(**settings)
    group, heads, appends = _group(attention), _heads(task, attention), len(task.outputs) > 1
    assert heads
    grouped = replace(attention, group=group)
    code = grouped.source("split_attention", "attention/split.cuh", _ROWS // group, config.tile_n, band=1)
    # A version of the cache that this call has not written is whole before its first launch.
    early = appends and not attention.operands["cache"].updates
    code.define(GROUP=group, STAGES=config.stages, SPLIT=config.split, APPENDS=appends, LOADS_EARLY=early)
    cache = code.parameter("Element*", pointer(task.outputs[1])) if appends else "nullptr"
    tensors = [heads.add(code), *(attention.strided(code, name) for name in "kv"), cache]
    call = attention.call(code, [*tensors, *map(code.integer, (config.grain, config.trigger))])
    tiles = grouped.tiles(_ROWS // group)
    # One more cluster checks the ends.
    clusters = combine("+", tiles, combine("min", tiles, int(attention.packed)))
    job = code.finish(call, target, combine("*", clusters, config.split), 32 * config.warps)
    rows = combine("*", combine("min", attention.queries, _ROWS // group), group)
    inbox = combine("*", combine("+", combine("*", rows, attention.size // 4), config.split + 1), _PART_BYTES)
    shared_bytes = combine("+", config.shared_bytes(attention.padded_size), inbox if config.split > 1 else 0)
    return replace(job, launch=replace(job.launch, shared_bytes=shared_bytes, cluster=(config.split, 1, 1)))


SPLIT_ATTENTION = Family("split_attention", _candidates, _kernel, _variants)
