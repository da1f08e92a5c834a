"""One configuration of kernels/sm90/gemm.cuh, and the resources that follow from it."""

import math
from dataclasses import dataclass
from functools import cached_property

from kimectl.sizes import ceil_div, round_up
from kimectl.targets import TARGETS

HOPPER = TARGETS["sm_90a"]
ROW_BYTES = 128
_WARP_STAGING_BYTES = 4096
_BARRIER_BYTES = 512
_MOST_STAGES = 24
_DRIVER_SHARED_BYTES = 1024  # reserved in each block
_SCHEDULER_REGISTERS = 512  # for each lane, shared by the warps of one of a multiprocessor's four schedulers
_TRADED_REGISTERS = 232
_OTHER_REGISTERS = 28  # that a consumer needs beside its sums


@dataclass(frozen=True)
class Shape:
    # Fixed by the task.
    products: int
    stageable: bool  # TMA can store the output
    swapped: bool
    # Chosen.
    tile_m: int
    tile_n: int
    warpgroups: int
    pingpong: int = 0
    split: int = 1
    cluster_m: int = 1
    cluster_n: int = 1
    persistent: int = 0
    resident: int = 1  # blocks that fit a multiprocessor; above 1, the next launch can start beside this one

    @property
    def team(self) -> int:
        """The warpgroups that share a tile."""
        return 1 if self.pingpong else self.warpgroups

    @property
    def width(self) -> int:
        """wgmma's N."""
        return self.tile_m if self.swapped else self.products * self.tile_n

    @property
    def sums(self) -> int:
        """The accumulator registers of a consumer thread."""
        return self.products * self.tile_m * self.tile_n // (128 * self.team)

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split

    @property
    def trades_registers(self) -> bool:
        return self.warpgroups == 2 and self.resident == 1 and self.sums > 64

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups + (128 if self.trades_registers else 32)

    @property
    def spare_registers(self) -> int:
        """What a consumer thread has left for the epilogue's operands."""
        warps = ceil_div(self.threads // 32 * self.resident, 4)
        limit = (
            _TRADED_REGISTERS if self.trades_registers else min(255, _SCHEDULER_REGISTERS // warps // 8 * 8)
        )
        return limit - self.sums - _OTHER_REGISTERS

    @property
    def staged(self) -> bool:
        return self.stageable and not self.swapped

    @property
    def piece(self) -> int:
        """Smaller pieces spread a split's additions over more blocks; larger ones store faster."""
        return 8 if self.swapped else math.gcd(self.tile_n, 64 if self.split <= 2 else 32)

    @property
    def deferred_units(self) -> int:
        """Those that overflow a warp's staging buffers and fit its spare registers, in whole pieces."""
        if not (self.staged and self.persistent) or self.pingpong:
            return 0
        buffered, piece_units = _WARP_STAGING_BYTES // 512, self.piece // 16
        units = min(self.sums // self.products // 8 - buffered, buffered, (self.spare_registers - 12) // 4)
        return max(0, units) // piece_units * piece_units

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.products * self.tile_n) * ROW_BYTES

    @property
    def staging_bytes(self) -> int:
        return self.staged * 4 * self.warpgroups * _WARP_STAGING_BYTES

    @property
    def shared_limit(self) -> int:
        return HOPPER.multiprocessor_shared_bytes // self.resident - _DRIVER_SHARED_BYTES

    @cached_property
    def stages(self) -> int:
        room = self.shared_limit - _BARRIER_BYTES - self.persistent * self.staging_bytes
        return min(_MOST_STAGES, room // self.stage_bytes)

    @property
    def staging_offset(self) -> int:
        if self.persistent:
            return self.stages * self.stage_bytes
        pieces = self.tile_m * self.tile_n // (16 * self.piece)
        inbox = ceil_div(pieces, self.split) * (self.split - 1) * self.products * 16 * self.piece * 4
        return round_up(inbox, 1024)

    @property
    def barrier_offset(self) -> int:
        return max(self.stages * self.stage_bytes, self.staging_offset + self.staging_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + _BARRIER_BYTES

    @cached_property
    def feasible(self) -> bool:
        fits = self.width <= 256 and self.spare_registers >= 0 and self.stages >= 3
        return fits and self.shared_bytes <= self.shared_limit
