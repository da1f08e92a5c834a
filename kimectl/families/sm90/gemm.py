"""The two families of Hopper products: `tile` has x on wgmma's 64-row side, and `stream` has w there."""

import math
from functools import lru_cache, partial

from kimectl.dtypes import DType
from kimectl.families.formula import BY_BOTH, formula_operands, variation
from kimectl.families.sm90.convolutions import convolution_work
from kimectl.families.sm90.cost import microseconds
from kimectl.families.sm90.products import product_work
from kimectl.families.sm90.settings import first_settings, other_settings
from kimectl.families.sm90.shape import CHOSEN, HOPPER, ROW_BYTES, Shape
from kimectl.families.sm90.source import form_of, gemm_recipe, has_constant_w
from kimectl.families.sm90.space import Problem, shapes_for
from kimectl.families.sm90.work import Work
from kimectl.families.task import PRODUCTS, Dims, Family, Recipe, Settings, Task
from kimectl.families.window import CONVOLUTIONS
from kimectl.ops.node import NUMBER, TENSOR, TRANSPOSE
from kimectl.sizes import evaluate, resolve
from kimectl.targets import Target

_CHEAP_OPS = ("add", "sub", "mul", "mul_no_nan", "neg", "abs", "relu", "cast")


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
        row_alignment=math.gcd(evaluate(x.pitch, dims) * x.dtype.bytes, ROW_BYTES),
        gathered=task.op in CONVOLUTIONS,
        operand_bytes=sum(stored.dtype.bytes for stored in whole),
        operations=sum(2 if op in _CHEAP_OPS else 12 for op in ops),
        may_split=not task.invariant,  # a split changes the order of a row's sum
    )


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
