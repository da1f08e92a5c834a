"""How many blocks of a kernel fit on one multiprocessor."""

from dataclasses import dataclass

from kimectl.base.sizes import ceil_div, round_up
from kimectl.base.targets import Target

WARP_THREADS = 32
MAX_BLOCK_THREADS = 1024
# The driver keeps this much of each block's shared memory.
RESERVED_SHARED_BYTES = 1024
_SHARED_UNIT_BYTES = 128
# The register file is in four parts, and a warp takes whole units from one of them.
_PARTS, _PART_REGISTERS, _REGISTER_UNIT = 4, 16384, 256
_THREAD_REGISTERS = 255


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
    block_shared = round_up(shared_bytes + RESERVED_SHARED_BYTES, _SHARED_UNIT_BYTES)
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


def register_limit(threads: int, blocks: int) -> int:
    """The most registers that a thread may have, if this many blocks are to fit a multiprocessor."""
    warps = ceil_div(ceil_div(threads, WARP_THREADS) * blocks, _PARTS)
    units = _PART_REGISTERS // _REGISTER_UNIT // warps
    return min(_THREAD_REGISTERS, units * _REGISTER_UNIT // WARP_THREADS)
