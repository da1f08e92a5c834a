"""The configurations of a product with a quantised w."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from kimectl.base.dtypes import DType
from kimectl.families.sm90.config import Config, Traits
from kimectl.families.sm90.space import FEW_ROWS, Problem, is_useful
from kimectl.ir.blocks import BLOCK_COLUMNS, BLOCK_ROWS, Blocks, LosslessBlocks

_SPLITS = range(2, 9)
_TOKEN_TILES = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
# (tile_n, warpgroups)
_TEAMS = ((64, 1), (128, 2), (192, 3), (256, 2), (256, 4))
# (split, cluster_n, persistent)
_CLUSTERS = (*itertools.product((1,), (1, 2), (0, 1)), *((split, 1, 0) for split in _SPLITS))
_BURSTS = (4, 2, 1)
# By the wgmmas of a burst, as ptxas allots them, less those that the epilogue's registers can hold.
_OPERAND_REGISTERS = {1: 8, 2: 24, 4: 26}
_SHORTCUT_REGISTERS = {1: 8, 2: 14, 4: 26}  # its branch stops ptxas from decoding ahead
_INTERLEAVING_REGISTERS = 20  # more, where a long burst serves several slabs


@dataclass(frozen=True)
class DecodeConfig(Config):
    blocks: Blocks = field(kw_only=True)
    depth: int = 1  # of a stage, in blocks
    burst: int = 1  # the slices of 16 that are decoded together
    shortcut: int = 0  # decode with fewer instructions wherever the scales allow it

    @property
    def is_lossless(self) -> bool:
        return isinstance(self.blocks, LosslessBlocks)

    @property
    def slabs(self) -> int:
        return self.traits.products * self.stack

    @property
    def x_bytes(self) -> int:
        return self.depth * self.tile_m * BLOCK_COLUMNS * self.blocks.dtype.bytes

    @property
    def w_bytes(self) -> int:
        return self.depth * self.tile_n // BLOCK_ROWS * self.blocks.block_bytes

    @property
    def loop_registers(self) -> int:
        """A block's codes and scales, and two bursts of operands."""
        interleaved = self.slabs > 1 and self.slabs * self.burst == 4
        operands = (_SHORTCUT_REGISTERS if self.shortcut else _OPERAND_REGISTERS)[self.slabs * self.burst]
        operands += _INTERLEAVING_REGISTERS * interleaved + 6 * self.shortcut * (self.slabs - 1)
        return self.slabs * self.blocks.registers + operands


def _has_shortcut(blocks: Blocks) -> bool:
    return (blocks.quantization.scheme, blocks.dtype, blocks.scale_columns) == (
        "int4",
        DType.BF16,
        BLOCK_COLUMNS,
    )


def _bursts(config: DecodeConfig) -> list[DecodeConfig]:
    """The longest first."""
    configs = (
        replace(config, burst=burst) for burst in _BURSTS if burst * config.slabs in _OPERAND_REGISTERS
    )
    return [each for each in configs if each.feasible]


@cache
def _shapes(traits: Traits, blocks: Blocks, tile_m: int) -> list[DecodeConfig]:
    staged = traits.stageable and tile_m >= 48
    stores = [(1, fetched) for fetched in range(1 + traits.fetchable)] if staged else [(0, 0)]
    # While weights stream, the next launch should start beside this one.
    residents: tuple[int, ...] = (2, 3, 4) if tile_m <= 16 else (1, 2)
    if isinstance(blocks, LosslessBlocks):  # four would have too few stages and registers
        residents = residents[:2]
    configs = (
        DecodeConfig(
            traits, True, tile_m, *team, 0, split, 1, across, persistent, resident, *store, blocks=blocks
        )
        for team, (split, across, persistent), resident, store in itertools.product(
            _TEAMS, _CLUSTERS, residents, stores
        )
        if tile_m // across % 8 == 0 and (persistent or not traits.groups)
    )
    # Wider tiles hide the decoding behind the tensor cores.
    shortcut = int(_has_shortcut(blocks) and tile_m <= 64)
    return [each for config in configs for each in _bursts(replace(config, shortcut=shortcut))[:1]]


def at_depth(problem: Problem, config: DecodeConfig) -> Problem:
    """`problem` counts K in blocks, and the result in this shape's stages."""
    return replace(problem, steps=problem.steps // config.depth)


def _suits(problem: Problem, config: DecodeConfig) -> bool:
    if problem.steps % config.depth or not config.feasible:
        return False
    # The largest tiles have room to stage their outputs only where a block takes one of them.
    lone = config.tile_m > FEW_ROWS and config.split == 1 and not config.persistent
    forms = (config, replace(config, persistent=1)) if lone else (config,)
    return any(is_useful(at_depth(problem, config), each) for each in forms)


def decode_configs(problem: Problem, blocks: Blocks) -> Iterator[DecodeConfig]:
    """For few rows, the token tiles are the smallest that cover them in one or two. Experts' rows vary."""
    heights = {
        min((tile for tile in _TOKEN_TILES if tile * parts >= problem.m), default=0) for parts in (1, 2)
    }
    for height in _TOKEN_TILES:
        routed = problem.traits.groups and height >= min(problem.group_rows, 64)
        if routed or height in heights or (problem.m > FEW_ROWS and height >= 64):
            yield from (
                config for config in _shapes(problem.traits, blocks, height) if _suits(problem, config)
            )


def neighbours(problem: Problem, config: DecodeConfig) -> list[DecodeConfig]:
    """Those that differ in one setting that the model judges poorly."""
    configs = [replace(config, depth=depth) for depth in (1, 2)]
    configs += [replace(config, shortcut=each) for each in range(1 + _has_shortcut(config.blocks))]
    configs += [replace(config, resident=each) for each in (config.resident - 1, config.resident + 1) if each]
    configs += [
        replace(config, split=split)
        for split in _SPLITS
        if config.split > 1 and abs(split - config.split) <= 2
    ]
    configs = [each for changed in configs if changed != config for each in _bursts(changed)[:1]]
    return [each for each in configs + _bursts(config)[:2] if each != config and _suits(problem, each)]
