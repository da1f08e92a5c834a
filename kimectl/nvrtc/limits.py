"""What a GPU accepts of a launch, and how many of its blocks fit on one multiprocessor.

Checking here gives numbers where the driver gives "invalid value".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from kimectl.base.errors import InputError
from kimectl.base.sizes import ceil_div, format_shape, round_up
from kimectl.base.targets import Target

WARP_THREADS = 32
MAX_BLOCK_THREADS = 1024
# From sm_80 on, the driver keeps this much of each block's shared memory.
RESERVED_SHARED_BYTES = 1024
_SHARED_UNIT_BYTES = 128
# The register file is in four parts, and a warp takes whole units from one of them.
_PARTS, _PART_REGISTERS, _REGISTER_UNIT = 4, 16384, 256
_THREAD_REGISTERS = 255

_GRID = (2**31 - 1, 65535, 65535)
_BLOCK = (1024, 1024, 64)
_BLOCK_REGISTERS = 65536


@dataclass(frozen=True)
class Occupancy:
    """`blocks` is 0 if the kernel cannot launch. `limit` is threads, blocks, registers or shared memory."""

    blocks: int
    warps: int
    fraction: float
    limit: str


def occupancy(target: Target, registers: int, threads: int, shared_bytes: int) -> Occupancy:
    """`registers` are a thread's; `threads` and `shared_bytes`, static and dynamic, are a block's."""
    block_warps = ceil_div(threads, WARP_THREADS)
    most_warps = target.multiprocessor_threads // WARP_THREADS
    warp_registers = round_up(max(registers, 1) * WARP_THREADS, _REGISTER_UNIT)
    if target.capability >= (8, 0):
        block_shared = round_up(shared_bytes + RESERVED_SHARED_BYTES, _SHARED_UNIT_BYTES)
    else:
        block_shared = round_up(max(shared_bytes, 1), 2 * _SHARED_UNIT_BYTES)
    allowed = {
        "threads": most_warps // block_warps if threads <= MAX_BLOCK_THREADS else 0,
        "blocks": target.multiprocessor_blocks,
        "registers": _PART_REGISTERS // warp_registers * _PARTS // block_warps,
        "shared memory": target.multiprocessor_shared_bytes // block_shared,
    }
    limit = min(allowed, key=allowed.__getitem__)
    warps = allowed[limit] * block_warps
    return Occupancy(allowed[limit], warps, warps / most_warps, limit)


def shared_limit(target: Target, blocks: int) -> int:
    """The most shared memory that a block may have, if this many are to fit a multiprocessor."""
    return target.multiprocessor_shared_bytes // blocks - RESERVED_SHARED_BYTES


@cache
def register_limit(threads: int, blocks: int) -> int:
    """The most registers that a thread may have, if this many blocks are to fit a multiprocessor."""
    warps = ceil_div(ceil_div(threads, WARP_THREADS) * blocks, _PARTS)
    units = _PART_REGISTERS // _REGISTER_UNIT // warps
    return min(_THREAD_REGISTERS, units * _REGISTER_UNIT // WARP_THREADS)


def check_configuration(
    kernel: str,
    target: Target,
    grid: Sequence[int],
    block: Sequence[int],
    cluster: Sequence[int],
    shared_bytes: int,
    registers: int,
    max_threads: int | None,
) -> None:
    """`shared_bytes` is static and dynamic together; `max_threads` is the kernel's own launch bound."""
    threads, clustered = math.prod(block), math.prod(cluster)
    most_clustered = 16 if target.capability == (9, 0) else 8
    faults = (
        (not _within(grid, _GRID), f"a grid of {format_shape(grid)}; sides are 1 to {format_shape(_GRID)}"),
        (
            not _within(block, _BLOCK),
            f"a block of {format_shape(block)}; sides are 1 to {format_shape(_BLOCK)}",
        ),
        (
            threads > (max_threads or MAX_BLOCK_THREADS),
            f"{threads} threads a block; it allows {max_threads or MAX_BLOCK_THREADS}",
        ),
        (
            registers > register_limit(max(threads, 1), 1),
            f"{threads} threads of {registers} registers; a block has {_BLOCK_REGISTERS} in all",
        ),
        (
            not 0 <= shared_bytes <= target.block_shared_bytes,
            f"{shared_bytes} bytes of shared memory; {target.name} allows {target.block_shared_bytes}",
        ),
        (clustered > 1 and target.capability < (9, 0), f"a cluster; {target.name} has none"),
        (
            min(cluster) < 1 or clustered > most_clustered,
            f"a cluster of {format_shape(cluster)}; it may hold 1 to {most_clustered} blocks",
        ),
        (
            any(side % max(part, 1) for side, part in zip(grid, cluster, strict=True)),
            f"a grid of {format_shape(grid)}, which clusters of {format_shape(cluster)} do not divide",
        ),
    )
    for broken, cause in faults:
        if broken:
            raise InputError(f"{kernel} cannot be launched with {cause}")


def _within(sides: Sequence[int], limits: Sequence[int]) -> bool:
    return all(1 <= side <= limit for side, limit in zip(sides, limits, strict=True))
