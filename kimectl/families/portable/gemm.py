"""The family `portable`. All its candidates with no `split` add a row's terms in one order."""

from functools import lru_cache

from kimectl.base.targets import Target
from kimectl.families.portable.config import PortableConfig, configs
from kimectl.families.portable.cost import microseconds
from kimectl.families.portable.problem import Extents, PortableProblem, find_extents, find_problem
from kimectl.families.portable.source import gemm_kernel
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task

_NAME = "portable"


@lru_cache(maxsize=256)
def _ranked(problem: PortableProblem, extents: Extents, target: Target) -> list[tuple[float, Settings]]:
    return [
        (microseconds(problem, extents, config, target), config.settings)
        for config in configs(problem, target, extents.steps)
        if config.tile_m < 2 * max(extents.m, 9) and config.tile_n < 2 * max(extents.n, 17)
    ]


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    problem = find_problem(task, target)
    return _ranked(problem, find_extents(task, dims), target) if problem else []


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    problem = find_problem(task, target)
    assert problem
    return gemm_kernel(_NAME, task, problem, PortableConfig(**settings), target)


PORTABLE = Family(_NAME, _candidates, _kernel)
