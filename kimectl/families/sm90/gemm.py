"""The two families of Hopper products: `stream` for few rows, and `tile` for many."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import lru_cache, partial

from kimectl.dtypes import DType
from kimectl.families.formula import formula_operands
from kimectl.families.sm90.cost import microseconds
from kimectl.families.sm90.shape import HOPPER, ROW_BYTES, Shape
from kimectl.families.sm90.source import gemm_recipe
from kimectl.families.sm90.space import Problem, stream_shapes, tile_shapes
from kimectl.families.task import ALIGNMENT, Dims, Family, Recipe, Settings, Task
from kimectl.families.window import FORWARD
from kimectl.ops.node import NUMBER, TENSOR
from kimectl.sizes import ceil_div, evaluate
from kimectl.targets import Target

Space = Callable[[Problem], Iterator[Shape]]

_HALVES = (DType.F16, DType.BF16)
_CHOSEN = [field.name for field in fields(Shape)][3:]
_CHEAP_OPS = ("add", "sub", "mul", "neg", "abs", "relu", "cast")
_BAND_ROWS = 2048
_PREFETCH_BYTES = 3 << 20
_MEMORY_BOUND_ROWS = 128


def _stageable(task: Task) -> bool:
    return task.output.dtype in _HALVES and task.output.alignment == ALIGNMENT


def _problem(task: Task, dims: Dims) -> Problem:
    x, ws = task.factors
    ops = [node.op for node in set(task.value.walk()) if node.op not in (TENSOR, NUMBER, task.op)]
    whole = [stored for stored in formula_operands(task) if stored.shape == task.output.shape]
    return Problem(
        m=evaluate(task.output.rows, dims),
        n=evaluate(ws[0].rows, dims),
        k=evaluate(ws[0].columns, dims),
        x_bytes=evaluate(x.bytes, dims),
        products=len(ws),
        stageable=_stageable(task),
        output_bytes=task.output.dtype.bytes,
        operand_bytes=sum(stored.dtype.bytes for stored in whole),
        operations=sum(2 if op in _CHEAP_OPS else 12 for op in ops),
        may_split=not task.invariant,  # a split changes the order of a row's sum
    )


def _prefetch_steps(problem: Problem, shape: Shape, budget: int) -> int:
    """The steps for each leading block that bring about `budget` bytes of weights into L2."""
    leaders = min(problem.tiles(shape)[1] * shape.split, HOPPER.multiprocessors * shape.resident)
    steps = budget // (leaders * shape.products * shape.tile_n * ROW_BYTES)
    return max(0, min(steps, ceil_div(problem.steps, shape.split) - shape.stages))


def _band(problem: Problem, shape: Shape, rows: int) -> int:
    """About `rows` rows, in bands of equal height."""
    down = problem.tiles(shape)[0] // shape.cluster_m
    return ceil_div(down, ceil_div(down * shape.tile_m * shape.cluster_m, rows))


@lru_cache(maxsize=256)
def _ranked(space: Space, problem: Problem) -> list[tuple[float, Settings]]:
    # With more rows, memory has time to spare and a prefetch only delays x.
    prefetch_bytes = _PREFETCH_BYTES * (problem.m <= _MEMORY_BOUND_ROWS)

    def settings(shape: Shape) -> Settings:
        return {name: int(getattr(shape, name)) for name in _CHOSEN} | {
            "deferred": shape.deferred_units,
            "band": _band(problem, shape, _BAND_ROWS),
            "prefetch": _prefetch_steps(problem, shape, prefetch_bytes),
        }

    return [(microseconds(problem, shape), settings(shape)) for shape in space(problem)]


def _candidates(space: Space, task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    multiplies = task.op == "linear" or (task.op in FORWARD and task.factors[1][0].layout == "filter")
    if not multiplies or target != HOPPER or task.real is not DType.F32:
        return []
    return _ranked(space, _problem(task, dims)) if task.factors[0].dtype in _HALVES else []


def _shape(swapped: bool, task: Task, settings: Settings) -> Shape:
    return Shape(len(task.anchors), _stageable(task), swapped, *(settings[name] for name in _CHOSEN))


def _variants(swapped: bool, task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    problem, shape = _problem(task, dims), _shape(swapped, task, settings)
    sizes = (0, 2, 4, 7) if problem.m <= 2 * _MEMORY_BOUND_ROWS else ()
    changes = [{"prefetch": _prefetch_steps(problem, shape, size << 20)} for size in sizes]
    changes += [{"band": _band(problem, shape, rows)} for rows in (512, 1024, 4096)] + [{"deferred": 0}]
    return [{**settings, **change} for change in changes]


def _family(name: str, swapped: bool, space: Space) -> Family:
    def recipe(task: Task, settings: Settings, target: Target) -> Recipe:
        return gemm_recipe(name, task, _shape(swapped, task, settings), settings)

    return Family(name, partial(_candidates, space), recipe, partial(_variants, swapped))


STREAM = _family("stream", True, stream_shapes)
TILE = _family("tile", False, tile_shapes)
