"""The family of Hopper products whose w is quantised, and is decoded in registers."""

from functools import lru_cache

from kimectl.base.dtypes import DType
from kimectl.base.sizes import combine, fixed
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import epilogue_operands
from kimectl.families.codegen.source import KernelSource
from kimectl.families.quantized import blocks_argument
from kimectl.families.sm90.config import CHOSEN, HOPPER, Config
from kimectl.families.sm90.decode_cost import decode_microseconds
from kimectl.families.sm90.decode_space import DecodeConfig, at_depth, decode_configs, neighbours
from kimectl.families.sm90.gemm import problem_of
from kimectl.families.sm90.instruction import wgmma
from kimectl.families.sm90.mapping import GemmMapping, Wiring, each_w, matrix_map, tail_rows
from kimectl.families.sm90.products import group_rows, groups_schedule, matrix_argument
from kimectl.families.sm90.settings import HINTS, first_settings, other_settings
from kimectl.families.sm90.source import gemm_kernel, traits_of
from kimectl.families.sm90.space import Problem
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.blocks import BLOCK_COLUMNS, BLOCK_ROWS, Blocks
from kimectl.ir.operand import Operand
from kimectl.plan.launch import Pointer

_OWN = ("depth", "burst", "shortcut")


def _weights(code: KernelSource, ws: tuple[Operand, ...]) -> str:
    return f"QuantizedWeights{{{{{', '.join(blocks_argument(code, w) for w in ws)}}}}}"


def _decoder(code: KernelSource, task: Task, config: DecodeConfig) -> str:
    if not config.is_lossless:
        code.include("sm90/decode_codes.cuh")
        code.define(SHORTCUT=bool(config.shortcut))
        return "Decoder{}"
    code.include("sm90/decode_lossless.cuh")
    code.define(SIBLINGS=len(task.parts))
    by_product = zip(*(part.factors[1] for part in task.parts), strict=True)
    slots = ", ".join(code.parameter("const u8*", Pointer(w.buffer)) for ws in by_product for w in ws)
    return f"Decoder{{{{{slots}}}}}"


def _mapping(task: Task) -> GemmMapping:
    """Its steps are blocks, of which a stage may hold several."""
    x, ws = task.factors
    blocks = combine("cdiv", ws[0].columns, BLOCK_COLUMNS)
    experts = fixed(ws[0].shape[0]) if task.op is ops.GROUPED_LINEAR else 0

    def wire(code: KernelSource, config: Config) -> Wiring:
        assert isinstance(config, DecodeConfig)
        decoder = _decoder(code, task, config)
        code.include("sm90/decode.cuh")
        code.define(STEP_BLOCKS=config.depth, BURST_SLICES=config.burst, **config.blocks.constants)
        code.declarations.append(wgmma(x.dtype, x.dtype, config, in_registers=True))
        steps = combine("//", blocks, config.depth)
        if experts:
            boxes = group_rows(code, x, [matrix_argument(code, x, config.tile_m // config.cluster_n)])
            rows = f"DeepBoxes{{{boxes}}}"
            w = f"QuantizedExperts{{{_weights(code, ws)}, {code.integer(ws[0].shape[1])}}}"
            schedule = groups_schedule(code, task, config, experts, [(steps, 2**31 - 1)])
        else:
            maps = ", ".join(code.tensor_map(matrix_map(x, box)) for box in tail_rows(x.rows, config))
            rows, w = f"DeepRows{{Rows{{{{{maps}}}, 0}}}}", each_w(task, lambda own: _weights(code, own))
            schedule = f"Single{{{code.integer(steps)}}}"
        return Wiring(rows, w, schedule, f"DecodingLoop{{{decoder}}}")

    return GemmMapping(x.rows, blocks, wire, groups=experts, may_idle=bool(experts))


def _settings(problem: Problem, config: DecodeConfig) -> Settings:
    return {
        **first_settings(at_depth(problem, config), config),
        **{name: getattr(config, name) for name in _OWN},
    }


def _config(task: Task, settings: Settings) -> DecodeConfig:
    chosen = (settings[name] for name in (*CHOSEN, *_OWN))
    return DecodeConfig(traits_of(task, _mapping(task)), True, *chosen, blocks=task.factors[1][0].blocks)


@lru_cache(maxsize=256)
def _ranked(problem: Problem, blocks: Blocks) -> list[tuple[float, Settings]]:
    configs = decode_configs(problem, blocks)
    return [(decode_microseconds(problem, config), _settings(problem, config)) for config in configs]


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if task.op not in (ops.LINEAR, ops.GROUPED_LINEAR) or target != HOPPER or task.real is not DType.F32:
        return []
    x, ws = task.factors
    if any(operand.quantization for operand in (x, *epilogue_operands(task))):
        return []
    if task.op is ops.GROUPED_LINEAR and fixed(ws[0].shape[1]) % BLOCK_ROWS:  # experts would share blocks
        return []
    alike = all(w.quantization and (w.quantization, w.dtype) == (ws[0].quantization, x.dtype) for w in ws)
    return _ranked(problem_of(task, _mapping(task), dims), ws[0].blocks) if alike and x.is_aligned else []


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    return gemm_kernel("decode", task, _mapping(task), _config(task, settings), settings)


def _variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    problem, config = problem_of(task, _mapping(task), dims), _config(task, settings)
    variants = [_settings(problem, each) for each in neighbours(problem, config)]
    return variants + other_settings(at_depth(problem, config), config, settings)


DECODE = Family("decode", _candidates, _kernel, _variants, hints=HINTS)
