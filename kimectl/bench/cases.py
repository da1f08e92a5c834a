"""A bucket's steps as the cases that `bench` times: the whole plan, and each line alone."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kimectl.bench.report import Case
from kimectl.plan.model import Plan, Step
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
    )


@dataclass(frozen=True)
class LineSteps:
    name: str
    steps: tuple[Step, ...]
    buffers: tuple[str, ...]
    inherited: tuple[str, ...]  # the buffers that earlier lines use too, so that this one only reads them


def split_lines(steps: tuple[Step, ...]) -> Iterator[LineSteps]:
    earlier: set[str] = set()
    for line, group in itertools.groupby(steps, key=lambda step: step.line):
        own = tuple(group)
        buffers = tuple(dict.fromkeys(name for step in own for name in step.launch.buffers))
        yield LineSteps(line, own, buffers, tuple(name for name in buffers if name in earlier))
        earlier.update(buffers)
