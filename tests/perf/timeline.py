"""When each launch of one call of a plan starts and ends, from torch.profiler."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kimectl.base.errors import CheckError
from kimectl.plan.layers import group_label, group_rounds
from kimectl.plan.model import Bucket, Program, Step


class Span(NamedTuple):
    name: str
    start: float
    end: float


class _Row(NamedTuple):
    step: Step
    start: float
    end: float
    adds: float  # launches overlap, so what one costs is how much later it ends than those before it


def kernels_of(work: Callable[[], object]) -> list[Span]:
    """In microseconds, and in the order of their ends, which overlapping launches keep."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    events = [each for each in profiler.events() if each.device_type is not torch.autograd.DeviceType.CPU]
    spans = (Span(each.name, each.time_range.start, each.time_range.end) for each in events)
    return sorted(spans, key=lambda span: span.end)


def timeline(spans: Sequence[Span], program: Program, bucket: Bucket) -> str:
    """Of the last of the bucket's calls that has another after it."""
    steps, functions = program.call_steps(bucket), {each.name: each.function for each in program.kernels}
    wanted = [functions[step.launch.kernel] for step in steps]
    spans = [span for span in spans if span.name in wanted]
    names = [span.name for span in spans]
    found = [at for at in range(len(spans) - len(steps)) if names[at : at + len(steps)] == wanted]
    if not found:
        raise CheckError(f"the profiler saw {len(spans)} of the plan's launches, but no call of {len(steps)}")
    *call, following = spans[found[-1] :][: len(steps) + 1]
    rows, origin, latest = [], call[0].start, call[0].start
    for step, span in zip(steps, call, strict=True):
        rows.append(_Row(step, span.start - origin, span.end - origin, max(span.end - latest, 0)))
        latest = max(latest, span.end)
    lines = [
        f"{len(steps)} launches end at {latest - origin:.1f} µs, and the next call starts "
        f"{following.start - latest:.1f} later. A layer's start and end are the middle layer's.",
        f"{'start':>9} {'end':>9} {'lasts':>7} {'adds':>7} {'in all':>8}",
    ]
    groups = group_rounds(rows, lambda row: row.step.line, lambda row: row.step.choice)
    for group in sorted(groups, key=lambda group: group[len(group) // 2].start):
        step, start, end, _ = group[len(group) // 2]
        lasts = statistics.median(row.end - row.start for row in group)
        adds, total = statistics.median(row.adds for row in group), sum(row.adds for row in group)
        lines.append(
            f"{start:9.1f} {end:9.1f} {lasts:7.1f} {adds:7.1f} {total:8.1f}  "
            f"{group_label(step.line, group)[:40]}: {step.choice[:70]}"
        )
    return "\n".join(lines)
