"""The two families of Hopper products: `tile` has x on wgmma's 64-row side, and `stream` has w there."""

from functools import lru_cache, partial

from kimectl.dtypes import DType
from kimectl.families.formula import BY_BOTH, formula_operands, variation
from kimectl.families.sm90.convolutions import convolution_work
from kimectl.families.sm90.cost import microseconds
from kimectl.families.sm90.products import product_work
from kimectl.families.sm90.shape import CHOSEN, HOPPER, Shape
from kimectl.families.sm90.source import form_of, gemm_recipe, has_constant_w
from kimectl.families.sm90.space import FEW_ROWS, Problem, shapes_for
from kimectl.families.sm90.work import Work
from kimectl.families.task import PRODUCTS, Dims, Family, Recipe, Settings, Task
from kimectl.families.window import CONVOLUTIONS
from kimectl.ops.node import NUMBER, TENSOR, TRANSPOSE
from kimectl.sizes import ceil_div, evaluate, resolve
from kimectl.targets import Target

_CHEAP_OPS = ("add", "sub", "mul", "mul_no_nan", "neg", "abs", "relu", "cast")
_BAND_ROWS = 2048
_PREFETCH_BYTES = 3 << 20
_L2_BYTES = 50 << 20


def work_of(task: Task) -> Work | None:
    if task.op not in (*PRODUCTS, *CONVOLUTIONS) or task.exact:
        return None
    if task.real is not DType.F32 and task.factors[0].dtype.is_float:
        return None
    return product_work(task) if task.op in PRODUCTS else convolution_work(task)


def problem_of(task: Task, work: Work, dims: Dims) -> Problem:
    x, ws = task.factors
    ops = [node.op for node in set(task.value.walk()) if node.op not in (TENSOR, NUMBER, TRANSPOSE, task.op)]
    whole = [stored for stored in formula_operands(task) if variation(stored) == BY_BOTH]
    m, n, steps, count = resolve((work.rows, task.output.columns, work.steps, work.count), dims)
    return Problem(
        form_of(task, work),
        m,
        n,
        steps,
        count,
        memory_bytes=sum(evaluate(stored.least_bytes, dims) for stored in (x, task.output, *whole)),
        w_bytes=sum(evaluate(w.least_bytes, dims) for w in ws),
        constant=has_constant_w(task),
        follows=x.role != "input",
        gathered=task.op in CONVOLUTIONS,
        operand_bytes=sum(stored.dtype.bytes for stored in whole),
        operations=sum(2 if op in _CHEAP_OPS else 12 for op in ops),
        may_split=not task.invariant,  # a split changes the order of a row's sum
    )


def _prefetch_steps(problem: Problem, shape: Shape, budget: int) -> int:
    """The steps for each leading block that bring about `budget` bytes of weights into L2."""
    leaders = min(problem.tiles(shape)[1] * shape.split, HOPPER.multiprocessors * shape.resident)
    steps = budget // (leaders * shape.form.products * shape.w_bytes)
    useful = problem.constant and not problem.form.groups
    return useful * max(0, min(steps, ceil_div(problem.steps, shape.split) - shape.stages))


def _band(problem: Problem, shape: Shape, rows: int) -> int:
    """About `rows` rows, in bands of equal height."""
    down = ceil_div(problem.m, shape.tile_m * shape.cluster_m)
    return ceil_div(down, ceil_div(down * shape.tile_m * shape.cluster_m, rows))


def first_settings(problem: Problem, shape: Shape) -> Settings:
    # With more rows, memory has time to spare and a prefetch only delays x.
    prefetch_bytes = _PREFETCH_BYTES * (problem.m <= FEW_ROWS)
    return {name: int(getattr(shape, name)) for name in CHOSEN} | {
        "deferred": shape.deferred_units,
        "band": _band(problem, shape, _BAND_ROWS),
        "prefetch": _prefetch_steps(problem, shape, prefetch_bytes),
        "evict": 0,
        "backwards": 0,
        "scouts": 0,
        "scouted": 0,
        "trigger": 0,
        "early": shape.stages,
        "ahead": 4 * (not problem.follows and not problem.form.groups),
    }


def other_settings(problem: Problem, shape: Shape, settings: Settings) -> list[Settings]:
    sizes = (0, 2, 4, 7) if problem.m <= 4 * FEW_ROWS else ()
    changes = [{"prefetch": _prefetch_steps(problem, shape, size << 20)} for size in sizes]
    if shape.persistent and not problem.form.groups:
        changes += [{"band": _band(problem, shape, rows)} for rows in (512, 1024, 4096)]
    if shape.staged and problem.memory_bytes + problem.w_bytes > _L2_BYTES:
        changes.append({"evict": 1 - settings["evict"]})
    if problem.follows and problem.memory_bytes > _L2_BYTES // 2 and not problem.form.groups:
        changes.append({"backwards": 1 - settings["backwards"]})
    return [{**settings, **change} for change in (*changes, {"deferred": 0})]


@lru_cache(maxsize=256)
def _ranked(swapped: bool, problem: Problem) -> list[tuple[float, Settings]]:
    shapes = shapes_for(problem, swapped)
    return [(microseconds(problem, shape), first_settings(problem, shape)) for shape in shapes]


def _candidates(swapped: bool, task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    work = work_of(task) if target == HOPPER else None
    return _ranked(swapped, problem_of(task, work, dims)) if work else []


def _configured(swapped: bool, task: Task, settings: Settings) -> tuple[Work, Shape]:
    work = work_of(task)
    assert work
    return work, Shape(form_of(task, work), swapped, *(settings[name] for name in CHOSEN))


def _variants(swapped: bool, task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    work, shape = _configured(swapped, task, settings)
    return other_settings(problem_of(task, work, dims), shape, settings)


def _family(name: str, swapped: bool) -> Family:
    def recipe(task: Task, settings: Settings, target: Target) -> Recipe:
        return gemm_recipe(name, task, *_configured(swapped, task, settings), settings)

    return Family(name, partial(_candidates, swapped), recipe, partial(_variants, swapped))


STREAM = _family("stream", True)
TILE = _family("tile", False)
