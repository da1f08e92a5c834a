"""The configurations of kernels/portable/gemm/gemm.cuh, and the resources that follow from each."""

from dataclasses import asdict, dataclass
from functools import cache

from kimectl.base.sizes import ceil_div
from kimectl.base.targets import Target
from kimectl.families.portable.problem import PortableProblem, Reading
from kimectl.families.task import Settings
from kimectl.ir.operand import TILE_BYTES
from kimectl.nvrtc.limits import register_limit, shared_limit

# A tile's rows, its columns over all products, and the warps down and across.
_TILES = (
    *((16, 16, 1, 2), (16, 32, 1, 4), (16, 48, 1, 6), (16, 64, 1, 4), (16, 128, 1, 4)),
    *((32, 32, 2, 2), (32, 48, 2, 2), (32, 64, 1, 4), (32, 128, 1, 4)),
    *((64, 16, 4, 1), (64, 32, 2, 2), (64, 48, 2, 2), (64, 64, 2, 2), (64, 64, 2, 4), (64, 96, 2, 2)),
    *((64, 128, 2, 2), (64, 128, 2, 4), (64, 256, 1, 8)),
    *((128, 32, 4, 1), (128, 64, 2, 2), (128, 64, 4, 2), (128, 96, 2, 2), (128, 96, 4, 2)),
    *((128, 128, 2, 2), (128, 128, 2, 4), (128, 192, 2, 4), (128, 256, 2, 4)),
    *((256, 64, 4, 2), (256, 128, 4, 2)),
)
# The same for one of a block's teams, and how many of those share K.
_SPLIT_TILES = (
    *((16, 16, 1, 1, 4), (16, 16, 1, 2, 2), (16, 32, 1, 1, 4), (16, 32, 1, 2, 2), (16, 48, 1, 1, 4)),
    *((32, 32, 1, 1, 4), (32, 32, 1, 2, 2), (32, 48, 1, 1, 4), (32, 48, 1, 2, 2), (32, 64, 1, 2, 2)),
    *((64, 32, 1, 1, 4), (64, 32, 2, 1, 2), (64, 48, 1, 1, 4), (64, 64, 1, 1, 4), (64, 64, 1, 2, 2)),
    *((64, 96, 2, 2, 2), (128, 48, 2, 1, 2), (128, 64, 2, 2, 2)),
)
# There, the assembler turns an FP8 instruction into conversions and f16 ones.
_WIDENING_FP8 = ((9, 0), (10, 0))
_MOST_RESIDENT = 3
_LEAST_STAGES, _MOST_STAGES = 3, 16
_OTHER_REGISTERS = 44  # that a thread needs for addresses and counters


@dataclass(frozen=True)
class PortableConfig:
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    stages: int
    resident: int  # blocks that fit a multiprocessor
    split: int = 1  # teams of `warps_m` by `warps_n` warps, which take the steps in turn

    @property
    def settings(self) -> Settings:
        return {name: value for name, value in asdict(self).items() if (name, value) != ("split", 1)}

    @property
    def team_threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return self.split * self.team_threads

    @property
    def register_limit(self) -> int:
        return register_limit(self.threads, self.resident)

    def stage_bytes(self, problem: PortableProblem) -> int:
        return (self.tile_m + problem.products * self.tile_n) * TILE_BYTES

    def warp_lines(self, problem: PortableProblem) -> tuple[int, int]:
        """The rows of x and of all w that one warp multiplies."""
        return self.tile_m // self.warps_m, problem.products * self.tile_n // self.warps_n

    def shared_bytes(self, problem: PortableProblem) -> int:
        staging = self.tile_m * (problem.products * self.tile_n + 8) * problem.sum_bytes
        return self.split * max(self.stages * self.stage_bytes(problem), staging)

    def registers(self, problem: PortableProblem, target: Target) -> int:
        """An estimate for a thread. The compiler has the last word: a kernel that spills is passed over."""
        rows, columns = self.warp_lines(problem)
        sums = rows * columns // 32 * problem.sum_bytes // 4 * (1 + problem.fp8)
        fragments = rows + 2 * columns if problem.core == "fma" else (rows + columns) // 2
        copies = ceil_div(self.tile_m * TILE_BYTES // problem.x.access, self.team_threads)
        windows = 4 * copies * problem.gathers
        scales = rows // 4 * problem.scaled
        widened = (rows + columns) * (problem.fp8 and target.capability in _WIDENING_FP8)
        return sums + fragments + windows + scales + widened + _OTHER_REGISTERS


def _can_copy(operand: Reading, rows: int, element_bytes: int, threads: int) -> bool:
    """Whether a panel's line is a power of two of bytes, which the threads share evenly."""
    line = rows * element_bytes if operand.transposed else TILE_BYTES
    return line.bit_count() == 1 and threads % (line // operand.access) == 0


def _fits(problem: PortableProblem, config: PortableConfig, target: Target, room: int) -> bool:
    return (
        config.tile_n % (8 * config.warps_n) == 0
        and (not problem.scaled or config.tile_n.bit_count() == 1)  # so that a warp has one scale of w
        and config.stages >= _LEAST_STAGES
        and config.shared_bytes(problem) <= room
        and config.registers(problem, target) <= config.register_limit
        and _can_copy(problem.x, config.tile_m, problem.element_bytes, config.team_threads)
        and _can_copy(problem.w, config.tile_n, problem.element_bytes, config.team_threads)
    )


@cache
def configs(problem: PortableProblem, target: Target, steps: int) -> list[PortableConfig]:
    """Each tile with as many stages as fit, and as `steps` can use."""
    found, tiles = [], [(*tile, 1) for tile in _TILES]
    tiles += [tile for tile in _SPLIT_TILES if problem.may_split and steps >= _LEAST_STAGES * tile[-1]]
    for resident in range(1, _MOST_RESIDENT + 1):
        room = shared_limit(target, resident)
        for rows, width, warps_m, warps_n, split in tiles:
            columns = width // problem.products
            useful = max(_LEAST_STAGES, min(_MOST_STAGES, ceil_div(steps, split) + 1))
            stages = min(useful, room // (split * (rows + width) * TILE_BYTES))
            across = min(warps_n, columns // 8)
            config = PortableConfig(rows, columns, warps_m, across, stages, resident, split)
            if _fits(problem, config, target, room):
                found.append(config)
    return found
