"""The family `portable`. All its candidates add a row's terms in one order, so it is batch-invariant."""

from dataclasses import asdict
from functools import lru_cache

from kimectl.families.portable.cost import microseconds
from kimectl.families.portable.problem import Extents, Problem, find_extents, find_problem
from kimectl.families.portable.shape import Shape, shapes
from kimectl.families.portable.source import gemm_recipe
from kimectl.families.task import Dims, Family, Recipe, Settings, Task
from kimectl.targets import Target

_NAME = "portable"


@lru_cache(maxsize=256)
def _ranked(problem: Problem, extents: Extents, target: Target) -> list[tuple[float, Settings]]:
    return [
        (microseconds(problem, extents, shape, target), asdict(shape))
        for shape in shapes(problem, target, extents.steps)
        if shape.tile_m < 2 * max(extents.m, 9) and shape.tile_n < 2 * max(extents.n, 17)
    ]


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    problem = find_problem(task, target)
    return _ranked(problem, find_extents(task, dims), target) if problem else []


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    problem = find_problem(task, target)
    assert problem
    return gemm_recipe(_NAME, task, problem, Shape(**settings), target)


PORTABLE = Family(_NAME, _candidates, _recipe)
