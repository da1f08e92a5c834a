"""The family `gemv`: a `linear` of a few rows in a whole model, with the norm before it if there is one."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from kimectl.base.dtypes import DType
from kimectl.base.sizes import MULTIPROCESSORS, ceil_div, combine, evaluate, fixed, round_up
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import Formula, add_epilogue, add_formula, epilogue_operands
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.norm import after_normalising, has_constant_vectors
from kimectl.families.quantized import blocks_argument
from kimectl.families.sm90.config import HOPPER, ROW_BYTES
from kimectl.families.sm90.mapping import matrix_map
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task, heavy_nodes
from kimectl.ir import ops
from kimectl.ir.blocks import BLOCK_COLUMNS, UNIT_BYTES, UNIT_ROWS
from kimectl.ir.operand import ALIGNMENT, TILE_COLUMNS, Operand
from kimectl.plan.launch import Integer, Launch, Pointer

PIECE_BYTES = 1024  # of a prefetch

_ROWS = (1, 2, 4, 8)
_MOST_HELD_RUNS = 4  # of a row that is normalised, in each thread
_MOST_HELD = 16384  # elements of x, beyond which they leave too little room for w
_MOST_BATCHED = 64  # outputs, beyond one tile's
# Two blocks fit a multiprocessor, each with the driver's kilobyte and that of the norm's sums.
_MOST_BYTES = HOPPER.multiprocessor_shared_bytes // 2 - 2048
_LEAST_RING_BYTES, _RING_BYTES, _WHOLE_RING_BYTES = 32 << 10, 64 << 10, 96 << 10
_LOSSLESS_RING_BYTES = 76 << 10  # three stages of two units for each of eight warps
# The bytes a microsecond that a warp multiplies.
_WARP_RATE, _LOSSLESS_WARP_RATE = 4e4, 2.5e4
# Above memory's rate, so that it comes before `stream`, which is slower in a chain.
_BYTES_A_MICROSECOND = 3.8e6
_AT_ONCE = 1 << 30


class Range(NamedTuple):
    start: Pointer
    pieces: int


def _norm_of(task: Task) -> Task | None:
    """The task that would store its x, if it computes that."""
    x = task.anchors[0].args[0]
    if x.source:
        return None
    output = replace(task.output, shape=x.shape, dtype=x.dtype, layout="dense")
    return replace(task, outputs=(output,), values=(x.args[0],))


@dataclass(frozen=True)
class Problem:
    widths: tuple[int, ...]
    depth: int
    products: int
    tiled: bool
    normalises: bool
    lossless: bool

    @staticmethod
    def of(task: Task) -> "Problem":
        ws, widths = task.factors[1], tuple(fixed(each.columns) for each in task.outputs)
        products = len(task.parts[0].anchors)
        w, normalises = ws[0], bool(_norm_of(task))
        return Problem(widths, fixed(w.columns), products, w.is_packed, normalises, w.is_lossless)

    @property
    def step_bytes(self) -> int:
        """Of a row of w."""
        return UNIT_BYTES * TILE_COLUMNS // (UNIT_ROWS * BLOCK_COLUMNS) if self.lossless else ROW_BYTES

    @property
    def row_bytes(self) -> float:
        return self.depth * self.step_bytes / TILE_COLUMNS

    @property
    def w_bytes(self) -> float:
        return self.products * sum(self.widths) * self.row_bytes

    @property
    def step_counts(self) -> tuple[int, ...]:
        """That a chunk may have. A lossless one is of whole groups, none of which may be missing."""
        if not self.lossless:
            return 1, 2, 4
        return (2,) if ceil_div(self.depth, BLOCK_COLUMNS) % 2 else (2, 4)

    def tiles(self, tile_n: int) -> int:
        return sum(ceil_div(width, tile_n) for width in self.widths)


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    warps: int
    steps: int
    stages: int = 1
    lead: int = 0

    def chunk_bytes(self, problem: Problem) -> int:
        return problem.products * self.steps * self.tile_n * problem.step_bytes

    def chunks(self, problem: Problem) -> int:
        """The most that one warp has of a tile."""
        return ceil_div(problem.depth, self.steps * TILE_COLUMNS * self.warps)

    def rounds(self, problem: Problem) -> int:
        return ceil_div(problem.tiles(self.tile_n), HOPPER.multiprocessors)

    def all_chunks(self, problem: Problem) -> int:
        """The most that one warp has of all its block's tiles."""
        return self.rounds(problem) * self.chunks(problem)

    def batch(self, problem: Problem) -> int:
        return max(1, min(self.rounds(problem), _MOST_BATCHED // (self.tile_m * self.tile_n)))

    def shared_bytes(self, problem: Problem) -> int:
        x = self.tile_m * (2 * round_up(problem.depth, self.steps * TILE_COLUMNS) + 16)
        sums = 4 * problem.products * self.batch(problem) * self.tile_m * self.tile_n
        return x + self.warps * (self.stages * (self.chunk_bytes(problem) + 8) + sums)

    def with_ring(self, problem: Problem, size: int) -> "Config":
        """With as many stages as it can use in so many bytes, and can fit."""
        most = min(self.all_chunks(problem), size // (self.warps * self.chunk_bytes(problem)))
        fitting = (replace(self, stages=stages) for stages in range(most, 0, -1))
        return next((each for each in fitting if each.shared_bytes(problem) <= _MOST_BYTES), self)

    def is_whole(self, problem: Problem) -> bool:
        """Whether a block's rings hold all its share of w."""
        return self.stages == self.all_chunks(problem)

    def fits(self, problem: Problem) -> bool:
        threads, padded = 32 * self.warps, round_up(problem.depth, self.steps * TILE_COLUMNS)
        held = not problem.normalises or self.tile_m * padded <= _MOST_HELD_RUNS * ALIGNMENT * threads
        streams = (
            self.stages > 1 and self.warps * self.stages * self.chunk_bytes(problem) >= _LEAST_RING_BYTES
        )
        small = self.tile_m * self.tile_n <= threads and self.shared_bytes(problem) <= _MOST_BYTES
        return held and small and (streams or self.is_whole(problem))


def _configs(problem: Problem, tile_m: int) -> Iterator[Config]:
    for tile_n, warps, steps in itertools.product((8, 16, 24, 32), (8, 4), problem.step_counts):
        config = Config(tile_m, tile_n, warps, steps).with_ring(problem, _WHOLE_RING_BYTES)
        if not config.is_whole(problem):
            config = config.with_ring(problem, _LOSSLESS_RING_BYTES if problem.lossless else _RING_BYTES)
        # The launch after a gated pair would take its room too soon. Any other is short, or attends.
        lead = max(1, config.stages - problem.lossless) if problem.products == 1 else 0
        if config.fits(problem):
            yield replace(config, lead=lead)


def _microseconds(problem: Problem, config: Config) -> float:
    """Memory's time, and that of the longest warp's chunks where nothing hides it.

    The small factors order the configurations as whole steps of Llama models did on an H100.
    """
    size, rounds = config.chunk_bytes(problem), config.rounds(problem)
    blocks, chunks = ceil_div(problem.tiles(config.tile_n), rounds), config.all_chunks(problem)
    streaming = problem.w_bytes / _BYTES_A_MICROSECOND
    streaming *= max(1.0, 0.85 * HOPPER.multiprocessors / blocks) ** 0.25
    streaming *= 1 + 0.08 / (config.tile_n if problem.tiled or problem.lossless else config.steps)
    if rounds > 2:
        streaming *= 1 + 0.01 * (config.tile_n != 24) + 0.01 * (config.warps > 4) * (not problem.lossless)
    rate = _LOSSLESS_WARP_RATE if problem.lossless else _WARP_RATE
    burst = min(chunks, config.stages) * (0.06 + size / rate) + 0.5 * (not config.is_whole(problem))
    return float(streaming) + burst + 0.002 * chunks + 0.02 * config.tile_m


@lru_cache(maxsize=256)
def _scored(problem: Problem, tile_m: int) -> list[tuple[float, Settings]]:
    return [(_microseconds(problem, config), asdict(config)) for config in _configs(problem, tile_m)]


def _suits(task: Task) -> bool:
    if not task.whole_model or task.invariant or task.real is not DType.F32:
        return False
    x, ws = task.anchors[0].args[0], task.factors[1]
    halves = x.dtype in (DType.F16, DType.BF16) and fixed(x.shape[-1]) % ALIGNMENT == 0
    plain = all(w.is_constant and w.is_aligned and w.layout == ws[0].layout != "blocks" for w in ws)
    plain = plain and not any(each.quantization for each in (*x.operands, *epilogue_operands(task)))
    if not (norm := _norm_of(task)):
        return halves and plain and x.operand.is_aligned
    simple = isinstance(norm.op, ops.Norm) and not heavy_nodes(norm.anchors[0].args[0])
    return halves and plain and simple and has_constant_vectors(norm)


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if target != HOPPER or task.op is not ops.LINEAR:
        return []
    tile_m = next((rows for rows in _ROWS if rows >= evaluate(task.output.rows, dims)), 0)
    small = 0 < tile_m * fixed(task.anchors[0].args[0].shape[-1]) <= _MOST_HELD
    return _scored(Problem.of(task), tile_m) if small and _suits(task) else []


def _variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    problem, config = Problem.of(task), Config(**settings)
    changed = [config.with_ring(problem, size << 10) for size in (48, 64, 96)]
    if not config.is_whole(problem):
        changed += [replace(config, lead=lead) for lead in (0, 1, config.stages, 2 * config.stages, _AT_ONCE)]
    return [asdict(each) for each in dict.fromkeys(changed) if each != config and each.fits(problem)]


def _x(code: KernelSource, task: Task) -> str:
    if not (norm := _norm_of(task)):
        x = task.factors[0]
        return f"Stored{{{code.parameter('const Element*', pointer(x))}, {code.integer(x.pitch)}}}"
    (anchor,), shape, (value, normalised) = norm.anchors, norm.output.shape, after_normalising(norm)
    prologue = add_formula(code, "Prologue", Formula(anchor.args[0], shape), task=task)
    affine = add_formula(code, "Affine", Formula(value, shape, {normalised: "first"}))
    centred, epsilon = str(anchor.op is ops.LAYER_NORM).lower(), float(anchor.args[-1].value)
    return f"Normalised<{centred}, Prologue, Affine>{{{prologue}, {affine}, f32({epsilon})}}"


def _weights(code: KernelSource, ws: tuple[Operand, ...], problem: Problem, config: Config) -> str:
    if problem.lossless:
        code.include("sm90/gemv_lossless.cuh")
        return f"LosslessWeights{{{{{', '.join(blocks_argument(code, w) for w in ws)}}}}}"
    code.include("sm90/gemv_plain.cuh")
    code.define(TILED=problem.tiled)
    depth = config.steps if problem.tiled else 1
    maps = ", ".join(f"&{code.tensor_map(matrix_map(w, config.tile_n, depth=depth))}" for w in ws)
    return f"PlainWeights{{{{{maps}}}}}"


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    problem, config, ws = Problem.of(task), Config(**settings), task.factors[1]
    threads, shared_bytes = 32 * config.warps, config.shared_bytes(problem)
    code = KernelSource(
        "gemv",
        Element=ws[0].dtype,
        DEPTH=problem.depth,
        PRODUCTS=problem.products,
        SIBLINGS=len(problem.widths),
        TILE_M=config.tile_m,
        TILE_N=config.tile_n,
        STEPS=config.steps,
        STAGES=config.stages,
        CHUNK_BYTES=config.chunk_bytes(problem),
        BATCH=config.batch(problem),
        ROW_THREADS=threads // config.tile_m,
        SHARED_BYTES=shared_bytes,
        PIECE_BYTES=PIECE_BYTES,
    )
    weights, tiles = _weights(code, ws, problem, config), problem.tiles(config.tile_n)
    work = f"Work{{{{{', '.join(code.results(task, live=True))}}}, {code.integer(tiles)}}}"
    x, epilogue = _x(code, task), add_epilogue(code, task)
    lead, own = code.integer(config.lead), Pointer(ws[0].buffer)
    # These are the last arguments, and empty until `prefetching` replaces them.
    ranges = (f"Range{{{code.parameter('const u8*', own)}, {code.integer(0)}}}" for _ in range(2))
    call = f"gemv({work}, {weights}, {x}, {epilogue}, {lead}, {', '.join(ranges)})"
    # The fewest blocks that need no more rounds.
    blocks = combine("cdiv", tiles, combine("cdiv", tiles, MULTIPROCESSORS))
    job = code.finish(
        call, target, combine("*", blocks, combine("min", task.output.rows, 1)), threads, resident=3
    )
    return replace(job, launch=replace(job.launch, shared_bytes=shared_bytes))


def prefetching(launch: Launch, first: Range | None, last: Range | None) -> Launch:
    arguments = list(launch.arguments)
    for place, given in ((len(arguments) - 4, first), (len(arguments) - 2, last)):
        if given:
            arguments[place : place + 2] = given.start, Integer(given.pieces)
    return replace(launch, arguments=tuple(arguments))


GEMV = Family("gemv", _candidates, _kernel, _variants)
