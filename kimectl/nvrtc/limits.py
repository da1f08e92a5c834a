"""What a GPU accepts of a launch. Checking here gives numbers where the driver gives "invalid value"."""

import math
from collections.abc import Sequence

from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape
from kimectl.base.targets import Target
from kimectl.nvrtc.occupancy import MAX_BLOCK_THREADS, register_limit

_GRID = (2**31 - 1, 65535, 65535)
_BLOCK = (1024, 1024, 64)
_CLUSTER_BLOCKS = 8
_BLOCK_REGISTERS = 65536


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
            min(cluster) < 1 or clustered > _CLUSTER_BLOCKS,
            f"a cluster of {format_shape(cluster)}; it may hold 1 to {_CLUSTER_BLOCKS} blocks",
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
