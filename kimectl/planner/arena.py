"""Offsets for the values between launches, so that those whose lives do not overlap share memory."""

from collections.abc import Collection, Mapping, Sequence

from kimectl.base.sizes import evaluate, round_up
from kimectl.families.task import Dims, Task
from kimectl.plan.model import Buffer

BUFFER_ALIGNMENT = 256


def place_buffers(
    tasks: Sequence[Task],
    outputs: Collection[str],
    dims: Dims,
    shares_scratch: bool = True,
    shared: Mapping[str, str] | None = None,
) -> tuple[Buffer, ...]:
    """Each takes the lowest gap that is free when it is written.

    A launch never writes what it reads, but for the `shared` values, which each name their one buffer.
    """
    shared = shared or {}
    last_use = {
        shared.get(name, name): index
        for index, task in enumerate(tasks)
        for name in (*task.writes, *task.reads)
    }
    placed: list[Buffer] = []
    live: list[Buffer] = []
    for index, task in enumerate(tasks):
        live = [buffer for buffer in live if last_use[buffer.name] >= index]
        for output in task.outputs:
            name = shared.get(output.buffer, output.buffer)
            if name in outputs or output.role == "state" or output.buffer in task.overwrites:
                continue
            size = round_up(evaluate(output.bytes, dims), BUFFER_ALIGNMENT)
            scratch = output.role == "scratch" and shares_scratch
            offset = 0
            for other in sorted(live, key=lambda buffer: buffer.offset):
                if other.scratch == scratch and other.offset < offset + size:
                    offset = other.offset + other.bytes
            placed.append(Buffer(name, offset, size, scratch))
            live.append(placed[-1])
    return tuple(placed)


def place_in_turn(sizes: Mapping[str, int], start: int) -> tuple[Buffer, ...]:
    """Buffers in the arena that share their memory with no other."""
    placed = []
    for name, size in sizes.items():
        placed.append(Buffer(name, start, round_up(size, BUFFER_ALIGNMENT), scratch=False))
        start += placed[-1].bytes
    return tuple(placed)


def extent(buffers: Sequence[Buffer], scratch: bool) -> int:
    return max((buffer.offset + buffer.bytes for buffer in buffers if buffer.scratch == scratch), default=0)
