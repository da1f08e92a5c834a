"""A program as format 2 stores it: launches that differ only in their buffers have one description."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache
from typing import TypeVar

from kimectl.base.errors import InputError
from kimectl.plan.launch import Launch
from kimectl.plan.model import Bucket, Buffer, Fold, Kernel, Movers, Program, Slot, Step

Item = TypeVar("Item")

# A place in a table of descriptions, and one in `names`.
Use = tuple[int, int]


@dataclass(frozen=True)
class SharedBucket:
    dims: Mapping[str, int]
    steps: tuple[Use, ...]
    buffers: tuple[tuple[str, int, int, bool], ...]
    arena_bytes: int
    scratch_bytes: int
    fixed: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class SharedProgram:
    """A description calls its buffers "0", "1" and so on. A row of `names` has a line's, and then theirs."""

    arch: str
    kernels: tuple[Kernel, ...]
    launches: tuple[Launch, ...]  # of the slots and folds
    steps: tuple[Step, ...]
    names: tuple[tuple[str, ...], ...]
    slots: tuple[tuple[str, str, int, int, Use, Use], ...]
    folds: tuple[tuple[str, int, int, Use], ...]
    buckets: tuple[SharedBucket, ...]
    movers: Movers | None = None


def _place(table: dict[Item, int], item: Item) -> int:
    return table.setdefault(item, len(table))


def share(program: Program) -> SharedProgram:
    launches: dict[Launch, int] = {}
    steps: dict[Step, int] = {}
    names: dict[tuple[str, ...], int] = {}

    def numbered(launch: Launch, line: str = "") -> tuple[Launch, int]:
        numbers = {name: str(number) for number, name in enumerate(dict.fromkeys(launch.buffers))}
        return launch.renamed(numbers), _place(names, (line, *numbers))

    def launch_use(launch: Launch) -> Use:
        description, row = numbered(launch)
        return _place(launches, description), row

    def step_use(step: Step) -> Use:
        description, row = numbered(step.launch, step.line)
        return _place(steps, replace(step, line="", launch=description)), row

    slots = tuple(
        (each.weight, each.layout, each.offset, each.bytes, launch_use(each.pack), launch_use(each.unpack))
        for each in program.slots
    )
    folds = tuple((each.name, each.offset, each.bytes, launch_use(each.launch)) for each in program.folds)
    buckets = tuple(
        SharedBucket(
            each.dims,
            tuple(map(step_use, each.steps)),
            tuple(map(astuple, each.buffers)),
            each.arena_bytes,
            each.scratch_bytes,
            each.fixed,
        )
        for each in program.buckets
    )
    tables = tuple(launches), tuple(steps), tuple(names)
    return SharedProgram(program.arch, program.kernels, *tables, slots, folds, buckets, program.movers)


def unshare(shared: SharedProgram) -> Program:
    def named(description: Launch, row: int) -> Launch:
        return description.renamed({str(number): name for number, name in enumerate(shared.names[row][1:])})

    def launch(use: Use) -> Launch:
        return named(shared.launches[use[0]], use[1])

    @cache  # buckets have many in common
    def step(use: Use) -> Step:
        description = shared.steps[use[0]]
        return replace(description, line=shared.names[use[1]][0], launch=named(description.launch, use[1]))

    try:
        slots = tuple(Slot(*each[:4], launch(each[4]), launch(each[5])) for each in shared.slots)
        folds = tuple(Fold(*each[:3], launch(each[3])) for each in shared.folds)
        buckets = tuple(
            Bucket(
                each.dims,
                tuple(map(step, each.steps)),
                tuple(Buffer(*buffer) for buffer in each.buffers),
                each.arena_bytes,
                each.scratch_bytes,
                each.fixed,
            )
            for each in shared.buckets
        )
    except LookupError:
        raise InputError(
            f"a launch of {shared.arch} refers to a description or a name that it lacks"
        ) from None
    return Program(shared.arch, shared.kernels, slots, buckets, folds, shared.movers)
