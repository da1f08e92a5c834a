"""A bucket's steps as the cases that `bench` times: the whole plan, and each line alone."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kimectl.bench.report import Case
from kimectl.gate.changes import facts_of
from kimectl.plan.launch import WORKSPACE
from kimectl.plan.model import Bucket, Fold, Plan, Step
from kimectl.verify.plan_under_test import PlanUnderTest


def describe(plan: Plan, tested: PlanUnderTest, steps: tuple[Step, ...], line: str = "") -> Case:
    """The case of these steps, not yet timed."""
    dims = tested.guarded.reference.dims
    return Case(
        plan.name,
        dims,
        *replace(tested.bucket, steps=steps).work(dims),
        tuple(step.choice for step in steps),
        sum(tested.kernels[step.launch.kernel].spill_bytes for step in steps if not step.launch.library),
        (),
        line,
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


def split_lines(
    bucket: Bucket, lines: Collection[str], folds: Sequence[Fold], versions: Mapping[str, str]
) -> Iterator[LineSteps]:
    """`versions` has the last version of each state tensor that a call updates."""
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
            if shares_state or any(writers[name] == index for name in names if name in scratch):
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
