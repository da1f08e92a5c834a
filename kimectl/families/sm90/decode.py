"""The family of Hopper products whose w is quantised, and is decoded in registers."""

from functools import lru_cache

from kimectl.dtypes import DType
from kimectl.families.blocks import BLOCK_COLUMNS, Blocks
from kimectl.families.entry import Entry
from kimectl.families.quantized import blocks_argument, blocks_of
from kimectl.families.sm90.decode_cost import decode_microseconds
from kimectl.families.sm90.decode_space import DecodeShape, at_depth, decode_shapes, neighbours
from kimectl.families.sm90.gemm import problem_of
from kimectl.families.sm90.instruction import wgmma
from kimectl.families.sm90.settings import first_settings, other_settings
from kimectl.families.sm90.shape import CHOSEN, HOPPER, Shape
from kimectl.families.sm90.source import form_of, gemm_recipe
from kimectl.families.sm90.space import Problem
from kimectl.families.sm90.work import Wiring, Work, matrix_map, tail_rows
from kimectl.families.task import Dims, Family, Recipe, Settings, Task
from kimectl.sizes import combine
from kimectl.targets import Target

_OWN = ("depth", "burst", "shortcut")


def _work(task: Task) -> Work:
    """Its steps are blocks, of which a stage may hold several."""
    x, ws = task.factors
    blocks = combine("cdiv", ws[0].columns, BLOCK_COLUMNS)

    def wire(entry: Entry, shape: Shape) -> Wiring:
        assert isinstance(shape, DecodeShape)
        entry.include("sm90/decode.cuh")
        entry.define(STEP_BLOCKS=shape.depth, BURST_SLICES=shape.burst, **shape.blocks.constants)
        entry.define(SHORTCUT=bool(shape.shortcut))
        entry.declarations.append(wgmma(x.dtype, x.dtype, shape, in_registers=True))
        maps = ", ".join(entry.tensor_map(matrix_map(x, box)) for box in tail_rows(x.rows, shape))
        return Wiring(
            f"DeepRows{{Rows{{{{{maps}}}, 0}}}}",
            f"QuantizedWeights{{{{{', '.join(blocks_argument(entry, w) for w in ws)}}}}}",
            f"Single{{{entry.integer(combine('//', blocks, shape.depth))}}}",
            "DecodingLoop{}",
        )

    return Work(x.rows, blocks, wire)


def _settings(problem: Problem, shape: DecodeShape) -> Settings:
    return {
        **first_settings(at_depth(problem, shape), shape),
        **{name: getattr(shape, name) for name in _OWN},
    }


def _shape(task: Task, settings: Settings) -> DecodeShape:
    chosen = (settings[name] for name in (*CHOSEN, *_OWN))
    return DecodeShape(form_of(task, _work(task)), True, *chosen, blocks=blocks_of(task.factors[1][0]))


@lru_cache(maxsize=256)
def _ranked(problem: Problem, blocks: Blocks) -> list[tuple[float, Settings]]:
    shapes = decode_shapes(problem, blocks)
    return [(decode_microseconds(problem, shape), _settings(problem, shape)) for shape in shapes]


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if task.op != "linear" or target != HOPPER or task.real is not DType.F32:
        return []
    x, ws = task.factors
    alike = all(w.quantization and (w.quantization, w.dtype) == (ws[0].quantization, x.dtype) for w in ws)
    return _ranked(problem_of(task, _work(task), dims), blocks_of(ws[0])) if alike and x.is_aligned else []


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    return gemm_recipe("decode", task, _work(task), _shape(task, settings), settings)


def _variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    problem, shape = problem_of(task, _work(task), dims), _shape(task, settings)
    variants = [_settings(problem, each) for each in neighbours(problem, shape)]
    return variants + other_settings(at_depth(problem, shape), shape, settings)


DECODE = Family("decode", _candidates, _recipe, _variants)
