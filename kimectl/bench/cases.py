"""A bucket's steps as the cases that `bench` times: the whole plan, and each line alone."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kimectl.bench.report import Case
from kimectl.gate.changes import facts_of
from kimectl.plan.launch import WORKSPACE
from kimectl.plan.model import Bucket, Buffer, Fold, Plan, Step
from kimectl.planner.assemble import in_memory
from kimectl.verify.buffers import RESTORE, restoring
from kimectl.verify.plan_under_test import PlanUnderTest


def describe(plan: Plan, tested: PlanUnderTest, steps: tuple[Step, ...], line: str = "") -> Case:
    """The case of these steps, not yet timed."""
    dims, given = tested.guarded.reference.dims, len(steps)
    steps = tuple(step for step in steps if step.launch.kernel != RESTORE)
    note = f"the time of {line} includes a copy that restores what it updates in place"
    return Case(
        plan.name,
        dims,
        *replace(tested.bucket, steps=steps).work(dims),
        tuple(step.choice for step in steps),
        sum(tested.kernels[step.launch.kernel].spill_bytes for step in steps if not step.launch.library),
        (),
        line,
        notes=(note,) if len(steps) < given else (),
        quantization_error=None if line else tested.guarded.reference.quantization_error,
        code="" if line else facts_of(plan, tested.program, tested.bucket, {}).sha256,
    )


@dataclass(frozen=True)
class LineSteps:
    """The launches of one line, or of several that share a launch, and all that they need to run alone."""

    name: str
    steps: tuple[Step, ...]
    stored: tuple[str, ...]  # the lines that they write
    known: frozenset[str]  # the lines that earlier ones wrote
    prelude: tuple[Step, ...]  # earlier steps, which write scratch values or state that these read
    folds: tuple[Fold, ...]
    tensors: tuple[str, ...]  # inputs, weights, state and lines
    scratch: Mapping[str, int]  # each buffer's bytes


def _without_sharing(bucket: Bucket, lines: Collection[str], sizes: Mapping[str, int]) -> Bucket:
    """With a buffer for each value that a line leaves for a later one to update in place.

    That one starts by copying the value, so it can be repeated. `sizes` has those of the plan's outputs.
    """
    sizes = {**sizes, **{each.name: each.bytes for each in bucket.buffers}}
    shared, holding = bucket.shared, dict[str, str]()
    steps: list[Step] = []
    buffers = [each for each in bucket.buffers if each.name not in shared]
    for label, group in itertools.groupby(bucket.steps, key=lambda step: step.line):
        own = tuple(group)
        left = {buffer: value for step in own for value, buffer in step.stores}
        buffers += (Buffer(value, 0, sizes[buffer], value not in lines) for buffer, value in left.items())
        found, holding = dict(holding), holding | left
        for step in own:
            stores = tuple((left[buffer], left[buffer]) for _, buffer in step.stores)
            copies = [
                restoring(left[buffer], found.pop(buffer)) for _, buffer in step.stores if buffer in found
            ]
            steps += (Step(label, "", False, 0, 0, copy, stores) for copy in copies)
            steps.append(replace(step, launch=in_memory(step.launch, holding), stores=stores))
    return replace(bucket, steps=tuple(steps), buffers=tuple(buffers))


def split_lines(
    bucket: Bucket,
    lines: Collection[str],
    folds: Sequence[Fold],
    versions: Mapping[str, str],
    sizes: Mapping[str, int] | None = None,
) -> Iterator[LineSteps]:
    """`versions` has the last version of each state tensor that a call updates, and `sizes` lines' bytes."""
    bucket = _without_sharing(bucket, lines, sizes or {})
    scratch = {
        each.name: each.bytes for each in bucket.buffers if each.name not in lines and each.name != WORKSPACE
    }
    constant = {fold.name for fold in folds}
    # The first step that names a buffer is the one that writes it.
    writers = {
        name: index for index, step in reversed(list(enumerate(bucket.steps))) for name in step.launch.buffers
    }
    stored_lines = [name for name in lines if name in writers and name not in constant]
    last = {name: index for index, step in enumerate(bucket.steps) for name in step.launch.buffers}
    start = 0
    for label, group in itertools.groupby(bucket.steps, key=lambda step: step.line):
        steps = tuple(group)
        names, prelude = dict.fromkeys(name for step in steps for name in step.launch.buffers), list[Step]()
        for index in reversed(range(start)):
            shares_state = any(
                name in versions and name in names for name in bucket.steps[index].launch.buffers
            )
            # Several steps may write a buffer that is updated in place.
            begun = {value for step in prelude for value, _ in step.stores}
            updates = any(
                value in begun or (value in names and value in scratch)
                for value, _ in bucket.steps[index].stores
            )
            if shares_state or updates or any(writers[name] == index for name in names if name in scratch):
                prelude.insert(0, bucket.steps[index])
                names |= dict.fromkeys(bucket.steps[index].launch.buffers)
        needed: list[Fold] = []
        for fold in reversed(folds):
            if fold.name in names:
                needed.insert(0, fold)
                names |= dict.fromkeys(fold.launch.buffers)
        own = range(start, start + len(steps))
        stored = [name for name in stored_lines if writers[name] in own]
        stored += [line for name, line in versions.items() if last[name] in own]
        # What the prelude writes again need not have the reference's bits.
        stored += [name for name in stored_lines if bucket.steps[writers[name]] in prelude]
        yield LineSteps(
            label,
            steps,
            tuple(stored),
            frozenset(name for name in stored_lines if writers[name] < start and name not in stored),
            tuple(prelude),
            tuple(needed),
            tuple(name for name in names if name not in scratch and name not in constant),
            {name: size for name, size in scratch.items() if name in names},
        )
        start += len(steps)
