"""The two families of Hopper products: `tile` has x on wgmma's 64-row side, and `stream` has w there."""

import math
from functools import lru_cache, partial

from kimectl.base.dtypes import DType
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import BY_BOTH, formula_operands, variation
from kimectl.families.sm90.config import CHOSEN, HOPPER, ROW_BYTES, Config
from kimectl.families.sm90.convolutions import convolution_mapping
from kimectl.families.sm90.cost import microseconds
from kimectl.families.sm90.mapping import GemmMapping
from kimectl.families.sm90.products import product_mapping
from kimectl.families.sm90.settings import first_settings, other_settings
from kimectl.families.sm90.source import gemm_recipe, has_constant_w, traits_of
from kimectl.families.sm90.space import Problem, configs_for
from kimectl.families.task import PRODUCTS, Dims, Family, KernelJob, Settings, Task
from kimectl.families.window import CONVOLUTIONS
from kimectl.ops.node import NUMBER, TENSOR, TRANSPOSE

_CHEAP_OPS = ("add", "sub", "mul", "mul_no_nan", "neg", "abs", "relu", "cast")


def mapping_of(task: Task) -> GemmMapping | None:
    if task.op not in (*PRODUCTS, *CONVOLUTIONS) or task.exact:
        return None
    if task.real is not DType.F32 and task.factors[0].dtype.is_float:
        return None
    return product_mapping(task) if task.op in PRODUCTS else convolution_mapping(task)


def problem_of(task: Task, mapping: GemmMapping, dims: Dims) -> Problem:
    x, ws = task.factors
    ops = [node.op for node in set(task.value.walk()) if node.op not in (TENSOR, NUMBER, TRANSPOSE, task.op)]
    whole = [stored for stored in formula_operands(task) if variation(stored) == BY_BOTH]
    m, n, steps, count = resolve((mapping.rows, task.output.columns, mapping.steps, mapping.count), dims)
    return Problem(
        traits_of(task, mapping),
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
    configs = configs_for(problem, swapped)
    return [(microseconds(problem, config), first_settings(problem, config)) for config in configs]


def _candidates(swapped: bool, task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    mapping = mapping_of(task) if target == HOPPER else None
    return _ranked(swapped, problem_of(task, mapping, dims)) if mapping else []


def _configured(swapped: bool, task: Task, settings: Settings) -> tuple[GemmMapping, Config]:
    mapping = mapping_of(task)
    assert mapping
    return mapping, Config(traits_of(task, mapping), swapped, *(settings[name] for name in CHOSEN))


def _variants(swapped: bool, task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    mapping, config = _configured(swapped, task, settings)
    return other_settings(problem_of(task, mapping, dims), config, settings)


def _family(name: str, swapped: bool) -> Family:
    def recipe(task: Task, settings: Settings, target: Target) -> KernelJob:
        return gemm_recipe(name, task, *_configured(swapped, task, settings), settings)

    return Family(name, partial(_candidates, swapped), recipe, partial(_variants, swapped))


STREAM = _family("stream", True)
TILE = _family("tile", False)
