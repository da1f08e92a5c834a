"""The two families of Hopper products: `tile` has x on wgmma's 64-row side, and `stream` has w there."""

import math
from functools import cached_property, lru_cache, partial
from operator import itemgetter

from kimectl.base.dtypes import DType
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import BY_BOTH, epilogue_operands, variation
from kimectl.families.sm90.config import CHOSEN, HOPPER, ROW_BYTES, Config
from kimectl.families.sm90.convolutions import convolution_mapping
from kimectl.families.sm90.cost import microseconds
from kimectl.families.sm90.mapping import GemmMapping
from kimectl.families.sm90.products import product_mapping
from kimectl.families.sm90.settings import HINTS, first_settings, other_settings
from kimectl.families.sm90.source import gemm_kernel, has_constant_w, traits_of
from kimectl.families.sm90.space import Problem, configs_for
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops


def mapping_of(task: Task) -> GemmMapping | None:
    if not isinstance(task.op, ops.Product) or task.exact:
        return None
    if task.real is not DType.F32 and task.factors[0].dtype.is_float:
        return None
    return product_mapping(task) if isinstance(task.op, ops.MatrixProduct) else convolution_mapping(task)


def problem_of(task: Task, mapping: GemmMapping, dims: Dims) -> Problem:
    x, ws = task.factors
    nodes = {node for node in task.value.walk() if isinstance(node.op, ops.Elementwise)}
    whole = [operand for operand in epilogue_operands(task) if variation(operand) == BY_BOTH]
    widths = resolve((output.columns for output in task.outputs), dims)
    m, steps, count = resolve((mapping.rows, mapping.steps, mapping.count), dims)
    return Problem(
        traits_of(task, mapping),
        m,
        sum(widths),
        steps,
        count,
        memory_bytes=sum(evaluate(operand.least_bytes, dims) for operand in (x, *task.outputs, *whole)),
        w_bytes=sum(evaluate(w.least_bytes, dims) for w in ws),
        constant=has_constant_w(task),
        follows=x.role != "input",
        row_alignment=math.gcd(evaluate(x.pitch, dims) // mapping.sections.count * x.dtype.bytes, ROW_BYTES),
        gathered=isinstance(task.op, ops.Convolution),
        operand_bytes=sum(operand.dtype.bytes for operand in whole) // len(widths),
        operations=sum(2 if ops.is_cheap(node) else 12 for node in nodes),
        may_split=not task.invariant,  # a split changes the order of a row's sum
        siblings=widths if len(widths) > 1 else (),
        sections=mapping.sections.count,
        quarters=mapping.sections.quarters,
        paired=mapping.sections.paired,
    )


class _Search:
    """A product has about 1,000 configurations. Each is scored, and given settings, only if it must be."""

    def __init__(self, swapped: bool, problem: Problem) -> None:
        self._swapped, self._problem = swapped, problem
        self._empty = not any(configs_for(problem, swapped))
        self._best: list[tuple[float, Settings]] = []

    @cached_property
    def _ranked(self) -> list[tuple[float, Config]]:
        configs = configs_for(self._problem, self._swapped)
        return sorted(((microseconds(self._problem, each), each) for each in configs), key=itemgetter(0))

    def is_empty(self) -> bool:
        return self._empty

    def best(self, count: int | None) -> list[tuple[float, Settings]]:
        ranked, best = self._ranked[:count], self._best
        if len(best) < len(ranked):
            self._best = best = [(cost, first_settings(self._problem, config)) for cost, config in ranked]
        return best[:count]

    def like(self, settings: Settings) -> list[Settings]:
        tile = settings.get("tile_m", 0), settings.get("tile_n", 0)
        return [
            first_settings(self._problem, config)
            for config in configs_for(self._problem, self._swapped, tile)
            if all(getattr(config, name) == settings.get(name) for name in CHOSEN)
        ]


_shared_search = lru_cache(maxsize=512)(_Search)


def _search(swapped: bool, task: Task, dims: Dims, target: Target) -> _Search | None:
    mapping = mapping_of(task) if target == HOPPER else None
    return _shared_search(swapped, problem_of(task, mapping, dims)) if mapping else None


def _candidates(swapped: bool, task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    search = _search(swapped, task, dims, target)
    return search.best(None) if search else []


def _configured(swapped: bool, task: Task, settings: Settings) -> tuple[GemmMapping, Config]:
    mapping = mapping_of(task)
    assert mapping
    return mapping, Config(traits_of(task, mapping), swapped, *(settings[name] for name in CHOSEN))


def _variants(swapped: bool, task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    mapping, config = _configured(swapped, task, settings)
    return other_settings(problem_of(task, mapping, dims), config, settings)


def _family(name: str, swapped: bool) -> Family:
    def job(task: Task, settings: Settings, target: Target) -> KernelJob:
        return gemm_kernel(name, task, *_configured(swapped, task, settings), settings)

    return Family(
        name,
        partial(_candidates, swapped),
        job,
        partial(_variants, swapped),
        partial(_search, swapped),
        HINTS,
    )


STREAM = _family("stream", True)
TILE = _family("tile", False)
