"""A model of the time of a product with a quantised w, on an H100, in a chain of overlapping launches.

Decoding bounds it sooner than memory does, so what matters most is the busiest multiprocessor's share.
A lossless w is the exception: with few rows it needs enough loads in flight.
"""

from dataclasses import dataclass

from kimectl.base.sizes import ceil_div
from kimectl.families.costs import late_share, smooth_max
from kimectl.families.sm90.decode_space import DecodeConfig
from kimectl.families.sm90.space import Problem
from kimectl.ir.blocks import BLOCK_COLUMNS

# A warp's instructions for one wgmma's operand, as counted in SASS.
_INSTRUCTIONS = {"int4": 15, "uint4": 16, "fp4": 23, "int8": 28, "uint8": 29, "fp8": 24, "lossless": 14}
_SHORTCUT_INSTRUCTIONS = 11
_ESCAPE_INSTRUCTIONS = 12  # for each burst of a lossless w, at a trained model's rate of escapes
_MEMORY_RATE = 3.2e6
_MEMORY_LATENCY = 0.8
_REREADING = 0.1  # what memory loses where two rows of tiles read one w
# A cluster must fit one of the GPU's groups of multiprocessors. These sizes explain which launches fit.
_GROUPS = (18, 18, 18, 18, 18, 18, 16, 8)


@dataclass(frozen=True)
class DecodeMachine:
    """In microseconds and bytes. Fitted to the tuner's races of int4 weights with no shortcut."""

    # One wgmma with its decoding, where enough warps hide each other's waits.
    instruction: float = 0.000966
    token: float = 0.000274
    # What a warpgroup alone on its multiprocessor waits in addition.
    lone_wgmma: float = 0.00692
    lone_burst: float = 0.00541
    overlap: float = 2.53  # how fully the tensor cores' time hides the decoding's
    stacking: float = 0.692  # of the blocks that could share a multiprocessor, the share that do
    l2_rate: float = 5.49e7
    start: float = 1.94
    late_start: float = 0.259
    wave: float = 1.56
    split_rate: float = 17200
    write_rate: float = 23300
    sharpness: float = 9.46


H100 = DecodeMachine()


def decode_microseconds(problem: Problem, config: DecodeConfig, machine: DecodeMachine = H100) -> float:
    down, _ = problem.tiles(config)
    # How many times all of w is read. A routing may leave most experts out.
    passes = down / (problem.traits.groups or 1)
    rows = min(config.tile_m, problem.group_rows)
    blocks = problem.blocks(config)
    usable = sum(size - size % config.cluster for size in _GROUPS)
    slots = usable * config.resident
    waves, last = ceil_div(blocks, slots), (blocks - 1) % slots + 1
    # A launch takes the slots that the last one left, which may well be several of one multiprocessor.
    even = ceil_div(last, usable)
    together = even + machine.stacking * (min(config.resident, last) - even)

    slices = ceil_div(problem.steps // config.depth, config.split) * config.depth * BLOCK_COLUMNS // 16
    instructions = (
        _SHORTCUT_INSTRUCTIONS if config.shortcut else _INSTRUCTIONS[config.blocks.quantization.scheme]
    )
    instructions += config.is_lossless * _ESCAPE_INSTRUCTIONS // config.burst
    wgmma = smooth_max(machine.overlap, instructions * machine.instruction, config.width * machine.token)
    waits = machine.lone_wgmma + machine.lone_burst / (config.burst * config.slabs)

    def wave(sharing: float) -> float:
        return slices * config.slabs * (sharing * config.warpgroups * wgmma + waits)

    outputs = rows * config.tile_n / config.split
    tail = outputs * (config.traits.output_bytes + problem.operand_bytes) / machine.write_rate
    sent = 4 * config.traits.products * config.tile_m * config.tile_n * (config.split - 1) / config.split
    tail += sent / machine.split_rate
    x_bytes = min(config.tile_m, problem.m) * 16 * config.blocks.dtype.bytes / config.cluster_n
    l2 = (blocks * slices * x_bytes + passes * problem.w_bytes) / machine.l2_rate
    busy = (waves - 1) * (wave(config.resident) + machine.wave + tail) + wave(together) + l2
    memory = (min(passes, 1) * problem.w_bytes + problem.memory_bytes) / _MEMORY_RATE
    if config.is_lossless:
        in_flight = min(blocks, slots) * (config.stages - 1) * config.traits.products * config.w_bytes
        memory *= 1 + _REREADING * (passes > 1)
        memory = max(memory, passes * problem.w_bytes / in_flight * _MEMORY_LATENCY)
    late = late_share(blocks, slots)
    return smooth_max(machine.sharpness, busy, memory) + machine.start + machine.late_start * late + tail
