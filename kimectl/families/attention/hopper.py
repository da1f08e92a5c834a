"""Attention on Hopper: the configurations of kernels/attention/hopper.cuh, their costs and their sources."""

import bisect
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache

from kimectl.base.sizes import MULTIPROCESSORS, canonical, ceil_div, combine, resolve
from kimectl.base.targets import Target
from kimectl.families.attention.operands import RESERVED_BYTES, Attention
from kimectl.families.attention.split import SPLIT_ATTENTION
from kimectl.families.codegen.source import pointer
from kimectl.families.costs import smooth_max
from kimectl.families.sm90.config import HOPPER
from kimectl.families.sm90.mapping import at_least_one
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.operand import ACCESS_BYTES
from kimectl.plan.launch import MapArgument

_KEY_TILES = (32, 64, 80, 96, 128, 160, 176, 208)
# Warpgroups of consumers, and resident blocks.
_TEAMS = ((2, 1), (3, 1), (4, 1), (1, 1), (1, 2), (1, 3), (2, 2))
_MOST_STAGES, _MOST_QUERY_STAGES = 4, 3
_BOOKKEEPING_BYTES = 1024  # descriptions and barriers
_LANE_REGISTERS = 512  # that the warps of one scheduler share
_CACHED_BYTES = 32 << 20  # of k and v, that stay in L2
# A bucket does not say how long packed sequences are, so they get the tiles that suit all these lengths.
_PACKED_LENGTHS, _PACKED_KEY_TILES = (1024, 256, 128, 48), (32, 64, 128)
_PROMPT_LENGTHS = (8192, 1024)  # with a cache, where short sequences have another kernel


@dataclass(frozen=True)
class Problem:
    sequences: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    padded_size: int
    left: int | None
    right: int | None
    reads_extras: bool
    invariant: bool
    packed: bool
    page: int

    @staticmethod
    def of(attention: Attention, dims: Dims) -> "Problem":
        sizes = resolve((attention.sequences, attention.queries, attention.keys), dims)
        sequences, queries, keys = (max(size, 1) for size in sizes)
        heads = attention.heads, attention.kv_heads, attention.padded_size
        window = attention.options.left, attention.options.right
        traits = attention.reads_extras, attention.task.invariant, attention.packed
        return Problem(
            sequences,
            queries,
            queries if attention.page else keys,
            *heads,
            *window,
            *traits,
            page=attention.page,
        )

    @property
    def likely(self) -> list["Problem"]:
        """Dense problems that stand for it."""
        if not self.packed:
            return [self]
        rows, lengths = max(self.queries, self.keys), _PROMPT_LENGTHS if self.page else _PACKED_LENGTHS
        counts = (min(self.sequences, max(rows // length, 1)) for length in lengths)
        return [
            replace(
                self, sequences=count, queries=ceil_div(self.queries, count), keys=ceil_div(self.keys, count)
            )
            for count in counts
        ]

    def tiles(self, rows: int) -> int:
        return self.sequences * self.heads * ceil_div(self.queries, rows)


@dataclass(frozen=True)
class Config:
    tile_m: int  # queries
    tile_n: int  # keys
    resident: int
    stages: int = 2
    query_stages: int = 1
    paired: int = 0

    @property
    def warpgroups(self) -> int:
        return self.tile_m // 64

    def shared_bytes(self, padded_size: int) -> int:
        rows = self.query_stages * self.tile_m + 2 * self.stages * self.tile_n
        return rows * padded_size * 2 + _BOOKKEEPING_BYTES

    def registers(self, padded_size: int, reads_extras: bool) -> tuple[int, int] | None:
        """A consumer's and the producer's, if there are enough. The second is 0 if they trade none."""
        wanted = self.tile_n * (5 if reads_extras else 3) // 4 + padded_size // 2 + 32
        warps = ceil_div(self.resident * (4 * self.warpgroups + 1), 4)
        if (even := min(_LANE_REGISTERS // warps // 8 * 8, 248)) >= wanted + 8:
            return even, 0
        launched = _LANE_REGISTERS // (self.resident * (self.warpgroups + 1)) // 8 * 8
        # The assembler holds each instruction to the registers that the block starts with.
        if max(self.tile_n, padded_size) // 2 + 32 > launched:
            return None
        pool = launched * (self.warpgroups + 1)
        for producer, spare in ((40, 8), (24, 0)):
            if (consumer := min((pool - producer) // self.warpgroups // 8 * 8, 240)) >= wanted + spare:
                return consumer, min(pool - consumer * self.warpgroups, 40)
        return None

    def fits(self, problem: Problem) -> bool:
        shared = self.resident * (self.shared_bytes(problem.padded_size) + RESERVED_BYTES)
        enough = self.registers(problem.padded_size, problem.reads_extras)
        return shared <= HOPPER.multiprocessor_shared_bytes and enough is not None


def _slopes(left: int | None, right: int | None) -> bool:
    """Whether a tile's length depends on its place, as under a causal mask."""
    return (left is None) != (right is None)


def _pairs(problem: Problem, rows: int, resident: int) -> bool:
    """Sorting by length is better, but it works only for one sequence whose k and v stay in L2."""
    cached = 4 * problem.keys * problem.kv_heads * problem.padded_size <= _CACHED_BYTES
    crowded = problem.likely[0].tiles(rows) > HOPPER.multiprocessors * resident
    return _slopes(problem.left, problem.right) and crowded and (problem.sequences > 1 or not cached)


def _key_tiles(problem: Problem) -> tuple[int, ...]:
    tiles: tuple[int, ...] = _PACKED_KEY_TILES if problem.packed else _KEY_TILES
    if problem.invariant:  # the blocks of keys fix the order of a row's sums
        tiles = (128 if problem.padded_size <= 128 and not problem.reads_extras else 64,)
    if page := problem.page:  # a block is a part of one page, or several pages of whole swizzles
        return tuple(keys for keys in tiles if page % keys == 0 or (keys % page == 0 and page >= 16))
    return tiles[: bisect.bisect_left(tiles, problem.keys) + 1]


def _configs(problem: Problem) -> Iterator[Config]:
    for (warpgroups, resident), keys in itertools.product(_TEAMS, _key_tiles(problem)):
        plain = Config(
            64 * warpgroups, keys, resident, paired=int(_pairs(problem, 64 * warpgroups, resident))
        )
        # Short sequences have few steps in a tile, so their loads must run several tiles ahead.
        depths = ((3, 2), (2, 2), (2, 1))
        deep = (replace(plain, stages=stages, query_stages=query_stages) for stages, query_stages in depths)
        yield from itertools.islice((config for config in deep if config.fits(problem)), 1)


def _steps(problem: Problem, config: Config) -> list[int]:
    """The blocks of keys of each tile of one head, or of an even sample of those tiles."""
    steps, shift = [], problem.keys - problem.queries
    stride = config.tile_m * ceil_div(problem.queries, 64 * config.tile_m)
    for first in range(shift, problem.keys, stride):
        lowest = 0 if problem.left is None else max(first - problem.left, 0)
        highest = problem.keys if problem.right is None else first + config.tile_m + problem.right
        steps.append(max(ceil_div(min(highest, problem.keys), config.tile_n) - lowest // config.tile_n, 1))
    return steps


def _microseconds(problem: Problem, config: Config) -> float:
    """The constants are fitted to the times that tests/perf/attention.py prints."""
    size, keys, steps = problem.padded_size, config.tile_n, _steps(problem, config)
    tiles = problem.tiles(config.tile_m)
    sharing = min(config.resident, ceil_div(tiles, HOPPER.multiprocessors))
    # In cycles, of one warpgroup's step.
    products = keys * size / 18
    softmax = keys * (12 if problem.reads_extras else 4.9) + 1.9 * size
    alone = 0.55 * products + 1.85 * softmax + 250
    together = sharing * config.warpgroups * smooth_max(2, products, softmax)
    step = smooth_max(4, alone, together, sharing * keys * size / 15)
    ending = 80 + 6 * sharing * config.warpgroups * size
    mean, longest = (count * step + ending for count in (sum(steps) / len(steps), max(steps)))
    slots = HOPPER.multiprocessors * sharing
    rounds = ceil_div(tiles, slots) if max(steps) < 2 * min(steps) else tiles / slots
    return 2 + max(rounds * mean, longest) / 1700


@lru_cache(maxsize=256)
def _scored(problem: Problem) -> list[tuple[float, Settings]]:
    return [
        (statistics.geometric_mean(_microseconds(each, config) for each in problem.likely), asdict(config))
        for config in _configs(problem)
    ]


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if (
        target != HOPPER
        or task.value.op not in ops.ATTENTIONS
        or SPLIT_ATTENTION.candidates(task, dims, target)
    ):
        return []
    attention = Attention.of(task)
    return _scored(Problem.of(attention, dims)) if attention.suits_tensor_cores else []


def _variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    problem, config = Problem.of(Attention.of(task), dims), Config(**settings)
    changed = [replace(config, stages=stages) for stages in range(2, _MOST_STAGES + 1)]
    changed += [replace(config, query_stages=stages) for stages in range(1, _MOST_QUERY_STAGES + 1)]
    if _slopes(problem.left, problem.right):
        changed.append(replace(config, paired=1 - config.paired))
    return [asdict(each) for each in dict.fromkeys(changed) if each != config and each.fits(problem)]


def _tensor_map(attention: Attention, name: str, rows: int) -> MapArgument:
    operand, size = attention.operands[name], attention.element.bytes
    (batch, length, heads, columns), strides = (1, *operand.shape)[-4:], attention.strides(name)
    panel = 32 if attention.padded_size % 64 else 64
    return MapArgument(
        operand.buffer,
        size,
        tuple(map(at_least_one, (columns, length, heads, batch))),
        tuple(combine("max", canonical(("*", strides[axis], size)), ACCESS_BYTES) for axis in (1, 2, 0)),
        (panel, rows, 1, 1),
        panel * size,
        offset=pointer(operand).offset,
    )


def _wgmma(name: str, attention: Attention, width: int, in_registers: bool) -> str:
    """The instruction names each of its registers. With its left operand in them, its right is transposed."""
    count, element = width // 2, attention.element
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    left = [f'"r"(left[{index}])' for index in range(4)] if in_registers else ['"l"(left)']
    *names, right, keep = (f"%{index}" for index in range(count + len(left) + 2))
    parameter, factor = "u64 left", names[count]
    if in_registers:
        parameter, factor = "const u32 (&left)[4]", f"{{{', '.join(names[count:])}}}"
    transposes = "1" if in_registers else "0, 0"
    return f"""\
DEVICE void {name}(f32 (&sums)[{count}], {parameter}, u64 right, bool accumulate) {{
  asm volatile("{{ .reg .pred keep; setp.ne.u32 keep, {keep}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element}"
               " {{{", ".join(names[:count])}}}, {factor}, {right}, keep, 1, 1, {transposes}; }}"
               : {sums} : {", ".join(left)}, "l"(right), "r"(u32(accumulate)));
}}"""


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    attention, config = Attention.of(task), Config(**settings)
    registers = config.registers(attention.padded_size, attention.reads_extras)
    assert registers
    shared_bytes = config.shared_bytes(attention.padded_size)
    band = attention.heads if _slopes(attention.options.left, attention.options.right) else 1
    tile = config.tile_m, config.tile_n
    code = attention.source(
        "attention", "attention/hopper.cuh", *tile, 1 if config.paired else band, bool(config.paired)
    )
    code.define(
        WARPGROUPS=config.warpgroups,
        STAGES=config.stages,
        QUERY_STAGES=config.query_stages,
        CONSUMER_REGISTERS=registers[0],
        PRODUCER_REGISTERS=registers[1],
        SHARED_BYTES=shared_bytes,
    )
    code.declarations += [
        _wgmma("wgmma_scores", attention, config.tile_n, in_registers=False),
        _wgmma("wgmma_values", attention, attention.padded_size, in_registers=True),
    ]
    keys = min(config.tile_n, attention.page or config.tile_n)
    boxes = {"q": config.tile_m, "k": keys, "v": keys}
    maps = [code.tensor_map(_tensor_map(attention, name, rows)) for name, rows in boxes.items()]
    blocks = combine("min", attention.tiles(config.tile_m), combine("*", MULTIPROCESSORS, config.resident))
    threads = 128 * config.warpgroups + (128 if registers[1] else 32)
    job = code.finish(attention.call(code, maps), target, blocks, threads, config.resident)
    return replace(job, launch=replace(job.launch, shared_bytes=shared_bytes))


ATTENTION = Family("attention", _candidates, _kernel, _variants)
