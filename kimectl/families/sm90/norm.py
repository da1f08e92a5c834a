"""The family `tile_norm`: a `tile` product whose clusters cover whole rows, and normalise them."""

from dataclasses import replace
from functools import lru_cache
from operator import itemgetter

from kimectl.base.dtypes import DType
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import Formula, add_formula
from kimectl.families.codegen.source import KernelSource
from kimectl.families.norm import after_normalising
from kimectl.families.sm90.config import CHOSEN, HOPPER, Config
from kimectl.families.sm90.cost import microseconds
from kimectl.families.sm90.gemm import mapping_of, problem_of
from kimectl.families.sm90.settings import first_settings, other_settings
from kimectl.families.sm90.source import gemm_kernel, traits_of
from kimectl.families.sm90.space import Problem, configs_for
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.graph import unrounded

_CLUSTERS = (1, 2, 4)
_OPERATIONS = 10  # that the norm adds for each element
_EXCHANGE_MICROSECONDS = 0.3


def _product(task: Task) -> Task | None:
    """What its norm normalises, as the task that would store it, if that is a product which this can do."""
    if (
        not isinstance(task.op, ops.Norm)
        or len(task.outputs) > 1
        or task.invariant
        or task.real is not DType.F32
    ):
        return None
    x = task.anchors[0].args[0]
    product = replace(task, values=(unrounded(x, task.output),))
    fits = x.op is ops.CAST and x.dtype is task.output.dtype and x.dtype.bytes == 2
    fits = (
        fits
        and product.op is ops.LINEAR
        and len(product.anchors) == 1
        and product.factors[0].dtype.bytes == 2
    )
    return product if fits and mapping_of(product) else None


def _problem(product: Task, dims: Dims) -> Problem:
    mapping = mapping_of(product)
    assert mapping
    problem = problem_of(product, mapping, dims)
    traits = replace(problem.traits, normalises=True)
    return replace(problem, traits=traits, operations=problem.operations + _OPERATIONS, may_split=False)


@lru_cache(maxsize=256)
def _ranked(problem: Problem) -> list[tuple[float, Settings]]:
    tiles = [(rows, problem.n // blocks) for rows in (64, 128, 192) for blocks in _CLUSTERS]
    scored = [
        (microseconds(problem, config) + _EXCHANGE_MICROSECONDS, first_settings(problem, config))
        for tile in tiles
        for config in configs_for(problem, False, tile)
        if config.staged and config.tile_n * config.cluster_n == problem.n
    ]
    return sorted(scored, key=itemgetter(0))


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    product = _product(task) if target == HOPPER else None
    return _ranked(_problem(product, dims)) if product else []


def _variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    product = _product(task)
    assert product
    problem = _problem(product, dims)
    return other_settings(
        problem, Config(problem.traits, False, *map(settings.__getitem__, CHOSEN)), settings
    )


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    product, (norm,) = _product(task), task.anchors
    mapping = product and mapping_of(product)
    assert product and mapping

    def normalising(code: KernelSource, destination: str) -> str:
        code.define(CENTRED=norm.op is ops.LAYER_NORM, EPSILON=float(norm.args[-1].value))
        code.include("sm90/norm.cuh")
        value, normalised = after_normalising(task)
        affine = add_formula(code, "Affine", Formula(value, task.output.shape, {normalised: "first"}))
        return f"Normalising{{{destination}, {affine}}}"

    traits = replace(traits_of(product, mapping), normalises=True)
    config = Config(traits, False, *map(settings.__getitem__, CHOSEN))
    return gemm_kernel("tile_norm", product, mapping, config, settings, normalising)


TILE_NORM = Family("tile_norm", _candidates, _kernel, _variants)
