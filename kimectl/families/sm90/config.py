"""One configuration of kernels/sm90/gemm.cuh, and the resources that follow from it."""

import math
from dataclasses import dataclass, fields
from functools import cached_property

from kimectl.base.sizes import ceil_div, round_up
from kimectl.base.targets import TARGETS
from kimectl.nvrtc.limits import register_limit, shared_limit

HOPPER = TARGETS["sm_90a"]
ROW_BYTES = 128
_RING_BYTES = 4096  # of a warp's staging buffers
_BARRIER_BYTES = 512
_MOST_STAGES = 24
_TRADED_REGISTERS = {2: 232, 3: 160}  # by the count of warpgroups
_OTHER_REGISTERS = 28  # that a consumer needs beside its sums


@dataclass(frozen=True)
class Traits:
    """What a task fixes of its kernel, whatever its sizes."""

    products: int = 1
    output_bytes: int = 2  # of an element
    stageable: bool = True  # TMA can store the output
    fetchable: bool = False  # TMA can load a residual
    # Of an element of all the epilogue's operands that have one for each row, or for each column.
    row_bytes: int = 0
    column_bytes: int = 0
    promoted: bool = False
    block_scaled: bool = False
    # Operands whose rows run across K.
    x_transposed: bool = False
    w_transposed: bool = False
    gathers: bool = False  # wgmma cannot transpose that operand, so it must be the slabs, in registers
    groups: int = 0
    normalises: bool = False  # a norm follows the epilogue, as in kernels/sm90/norm.cuh


@dataclass(frozen=True)
class Config:
    traits: Traits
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
    staged: int = 0
    fetched: int = 0

    @cached_property
    def team(self) -> int:
        """The warpgroups that share a tile."""
        return 1 if self.pingpong else self.warpgroups

    @cached_property
    def wide(self) -> int:
        """The tile's side along wgmma's N."""
        return self.tile_m if self.swapped else self.tile_n

    @cached_property
    def stack(self) -> int:
        """A warpgroup's slabs of 64 in one product."""
        return self.tile_m * self.tile_n // self.wide // 64 // self.team

    @cached_property
    def width(self) -> int:
        """wgmma's N."""
        return self.wide * (1 if self.swapped else self.traits.products)

    @property
    def run(self) -> int:
        """A thread's outputs that are neighbours in a row."""
        return 1 if self.swapped else 2

    @property
    def units(self) -> int:
        return self.stack * self.wide // (8 * self.run)

    @cached_property
    def sums(self) -> int:
        """The accumulator registers of a consumer thread."""
        return self.traits.products * self.stack * self.wide // 2

    @property
    def loop_registers(self) -> int:
        """What the main loop holds beside the sums."""
        scales = 2 + 3 * (self.wide // 4) if self.swapped else 4 * self.stack
        promotion = self.traits.promoted * self.width // 2 + self.traits.block_scaled * scales
        return promotion + self.traits.gathers * (16 * self.stack + 8)

    @property
    def side_registers(self) -> int:
        """For the epilogue's operands that vary along one side."""
        sides = (self.traits.row_bytes, self.traits.column_bytes)
        tall, wide = sides[::-1] if self.swapped else sides
        spread = ceil_div(self.wide, 32 * self.run) * ceil_div(wide * self.run, 4)
        norm = 4 * (self.stack + ceil_div(self.wide, 64)) if self.traits.normalises else 0
        return 2 * self.stack * ceil_div(tall, 4) + spread + norm

    @cached_property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split

    @property
    def trades_registers(self) -> bool:
        busy = self.sums + self.loop_registers > 64
        return busy and self.warpgroups in _TRADED_REGISTERS and self.resident == 1

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups + (128 if self.trades_registers else 64)

    @property
    def launch_registers(self) -> int:
        return register_limit(self.threads, self.resident)

    @cached_property
    def spare_registers(self) -> int:
        """What a consumer thread has left for the epilogue's operands and outputs."""
        limit = _TRADED_REGISTERS[self.warpgroups] if self.trades_registers else self.launch_registers
        return limit - self.sums - self.loop_registers - self.side_registers - _OTHER_REGISTERS

    @cached_property
    def piece(self) -> int:
        """Smaller pieces spread a split's additions over more blocks; larger ones store faster."""
        if self.swapped and not self.staged:
            return 8
        return math.gcd(self.wide, 64 if self.split <= 2 and self.traits.output_bytes <= 2 else 32)

    @property
    def burst_units(self) -> int:
        """Those that are staged between two fences."""
        whole = self.staged and self.split == 1
        return (_RING_BYTES // 2 // 16 // self.traits.output_bytes if whole else self.piece) // (8 * self.run)

    @property
    def unit_registers(self) -> int:
        """That hold one unit of outputs."""
        return 4 * ceil_div(self.run * self.traits.output_bytes, 4)

    @cached_property
    def deferred_units(self) -> int:
        """Those that overflow a warp's staging buffers and fit its spare registers, in whole pieces."""
        if not (self.staged and self.persistent) or self.pingpong or self.fetched:
            return 0
        buffered = _RING_BYTES // (128 * self.run * self.traits.output_bytes)
        units = min(self.units - buffered, buffered, (self.spare_registers - 12) // self.unit_registers)
        piece_units = self.piece // (8 * self.run)
        return max(0, units) // piece_units * piece_units

    @property
    def x_bytes(self) -> int:
        return self.tile_m * ROW_BYTES

    @property
    def w_bytes(self) -> int:
        """Of one product, in a stage."""
        return self.tile_n * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return round_up(self.x_bytes + self.traits.products * self.w_bytes, 1024)

    @property
    def warp_staging_bytes(self) -> int:
        whole = round_up(16 * self.stack * self.wide * self.traits.output_bytes, 1024)
        # A block with one tile stages it in its drained stages, all at once if they have the room.
        roomy = (
            not self.persistent and self.split == 1 and 4 * self.warpgroups * whole <= 3 * self.stage_bytes
        )
        return self.staged * (whole if self.fetched or roomy else _RING_BYTES)

    @property
    def staging_bytes(self) -> int:
        return 4 * self.warpgroups * self.warp_staging_bytes

    @property
    def control_bytes(self) -> int:
        """The barriers, and the table of a grouped product or the mailboxes of a norm."""
        if self.traits.normalises:
            return _BARRIER_BYTES + 8 * self.warpgroups * (8 + 128 * self.stack * self.cluster_n)
        return _BARRIER_BYTES + (8 * (self.traits.groups + 2) if self.traits.groups else 0)

    @property
    def shared_limit(self) -> int:
        return shared_limit(HOPPER, self.resident)

    @property
    def stages_apart(self) -> bool:
        """Whether the staging buffers are in use while the stages are."""
        return bool(self.persistent or self.fetched)

    @cached_property
    def inbox_bytes(self) -> int:
        """For the sums that a split's other blocks send."""
        pieces = self.tile_m * self.tile_n // (16 * self.piece)
        return ceil_div(pieces, self.split) * (self.split - 1) * self.traits.products * 16 * self.piece * 4

    @property
    def _room(self) -> int:
        return self.shared_limit - self.control_bytes - self.stages_apart * self.staging_bytes

    @cached_property
    def inbox_apart(self) -> bool:
        """With room of its own, a block can send its sums without asking whether the others are ready."""
        left = self._room - self.inbox_bytes
        roomy = left >= max(4 * self.stage_bytes, 5 * self.inbox_bytes, self.staging_bytes)
        return self.split > 1 and roomy

    @cached_property
    def stages(self) -> int:
        return min(_MOST_STAGES, (self._room - self.inbox_apart * self.inbox_bytes) // self.stage_bytes)

    @property
    def staging_offset(self) -> int:
        inbox = 0 if self.inbox_apart else round_up(self.inbox_bytes, 1024)
        return max(inbox, self.stages_apart * self.stages * self.stage_bytes)

    @property
    def _buffers_end(self) -> int:
        return max(self.stages * self.stage_bytes, self.staging_offset + self.staging_bytes)

    @property
    def inbox_offset(self) -> int:
        return self.inbox_apart * self._buffers_end

    @property
    def barrier_offset(self) -> int:
        return self._buffers_end + self.inbox_apart * self.inbox_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + self.control_bytes

    @cached_property
    def feasible(self) -> bool:
        # ptxas wants room for one wgmma among the registers that a thread starts with.
        fits = self.width <= min(256, 2 * (self.launch_registers - _OTHER_REGISTERS))
        fits = fits and self.spare_registers >= 0 and self.stages >= 3
        return fits and self.shared_bytes <= self.shared_limit


CHOSEN = [field.name for field in fields(Config)][2:]
