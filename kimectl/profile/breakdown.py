"""A profile: each launch's part of a call's time, what bounds it, and its files. Nothing here needs a GPU."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from kimectl.base.files import StrPath, write_file
from kimectl.base.records import to_data
from kimectl.base.sizes import MULTIPROCESSORS, resolve
from kimectl.base.targets import TARGETS
from kimectl.bench.report import Environment, case_label
from kimectl.families.task import Dims
from kimectl.measure.method import Ceilings
from kimectl.measure.statistics import median_interval
from kimectl.nvrtc.limits import Occupancy, occupancy
from kimectl.plan.layers import group_label, group_rounds
from kimectl.plan.model import Program, Step
from kimectl.profile.timeline.model import Timeline
from kimectl.runtime.call import find_bucket

FORMAT = 1
NO_KERNEL = "no kernel"
_NEAR_CEILING = 0.5
_SHORT_MICROSECONDS = 5


@dataclass(frozen=True)
class Rates:
    tflops: float
    terabytes_per_second: float
    compute_share: float  # of the ceilings
    memory_share: float


@dataclass(frozen=True)
class Stall:
    """A line of source, and how often Nsight Compute found a warp stalled there."""

    place: str
    source: str
    samples: int
    share: float  # of the launch's stalls
    reasons: Mapping[str, int]  # the commonest first


@dataclass(frozen=True)
class LaunchProfile:
    line: str
    kernel: str
    choice: str
    flops: int
    bytes: int
    microseconds: float  # what it adds to a call
    interval_us: tuple[float, float]
    share: float
    rates: Rates | None  # None where its time is lost in the noise
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    occupancy: float  # the share of a multiprocessor's warps that its blocks could take
    occupancy_limit: str
    multiprocessors: int  # that its grid can fill
    waves: float
    bound: str
    counters: Mapping[str, float | None] = field(default_factory=dict)
    stalls: tuple[Stall, ...] = ()

    @property
    def is_kernel(self) -> bool:
        """A function's call may also copy or set memory."""
        return self.occupancy_limit != NO_KERNEL


@dataclass(frozen=True)
class CaseProfile:
    plan: str
    dims: Mapping[str, int]
    microseconds: float = 0.0
    launches: tuple[LaunchProfile, ...] = ()
    failure: str = ""  # why it was not timed
    rates: Rates | None = None  # of a whole call, where its work is not known launch by launch
    timeline: Timeline | None = None

    @property
    def label(self) -> str:
        return case_label(self.plan, self.dims)


@dataclass(frozen=True)
class Profile:
    environment: Environment
    ceilings: Ceilings
    cases: tuple[CaseProfile, ...]


def _launch_sizes(program: Program, dims: Dims, multiprocessors: int) -> dict[str, int]:
    bound = program.buckets[find_bucket(program.buckets, dims)].dims if program.movers else dims
    return {**bound, MULTIPROCESSORS: multiprocessors}


def running_steps(program: Program, dims: Dims, multiprocessors: int) -> list[Step]:
    """The steps of a call, without those whose grids are empty."""
    sizes = _launch_sizes(program, dims, multiprocessors)
    steps = program.call_steps(program.buckets[find_bucket(program.buckets, dims)])
    return [step for step in steps if math.prod(resolve(step.launch.grid, sizes))]


def apportion(prefixes: Sequence[Sequence[float]]) -> list[tuple[float, tuple[float, float]]]:
    """Each launch's time and its interval. `prefixes[k]` has a sample a round, of a call and k more launches.

    The times add up to the whole. Where noise makes a longer prefix seem shorter, its last launch gets 0.
    """
    ends = [median(_differences(samples, prefixes[0])) for samples in prefixes]
    ends = [min(end, max(ends[-1], 0)) for end in itertools.accumulate(ends, max)]
    return [
        (ends[index + 1] - ends[index], median_interval(_differences(longer, shorter)))
        for index, (shorter, longer) in enumerate(itertools.pairwise(prefixes))
    ]


def _differences(longer: Sequence[float], shorter: Sequence[float]) -> list[float]:
    return [after - before for after, before in zip(longer, shorter, strict=True)]


def bound_of(microseconds: float, rates: Rates | None, filled: float) -> str:
    """`filled` is the share of the multiprocessors that get a block."""
    if rates is None:
        return "unresolved"
    if max(rates.compute_share, rates.memory_share) >= _NEAR_CEILING:
        return "compute" if rates.compute_share > rates.memory_share else "memory"
    if microseconds < _SHORT_MICROSECONDS:
        return "launch"
    return "grid" if filled <= 0.5 else "latency"


def rates_of(flops: int, moved: int, microseconds: float, ceilings: Ceilings) -> Rates:
    tflops, terabytes = flops / microseconds / 1e6, moved / microseconds / 1e6
    return Rates(tflops, terabytes, tflops / ceilings.tflops, terabytes / ceilings.terabytes_per_second)


def by_layers(profile: Profile, case: CaseProfile) -> list[LaunchProfile]:
    """Its launches, where those that a block repeats are one, with their times and work added up."""

    def joined(group: Sequence[LaunchProfile]) -> LaunchProfile:
        first, time = group[0], sum(each.microseconds for each in group)
        flops, moved = sum(each.flops for each in group), sum(each.bytes for each in group)
        margin = math.hypot(*(each.interval_us[1] - each.interval_us[0] for each in group)) / 2
        rates = rates_of(flops, moved, time, profile.ceilings) if time > margin else None
        filled = first.multiprocessors / profile.environment.multiprocessors if first.blocks else 1
        return replace(
            first,
            line=group_label(first.line, group),
            flops=flops,
            bytes=moved,
            microseconds=time,
            interval_us=(time - margin, time + margin),
            share=sum(each.share for each in group),
            rates=rates,
            bound=bound_of(time / len(group), rates, filled),
        )

    groups = group_rounds(case.launches, lambda each: each.line, lambda each: (each.kernel, each.blocks))
    return [joined(group) if len(group) > 1 else group[0] for group in groups]


def break_down(
    program: Program,
    dims: Dims,
    prefixes: Sequence[Sequence[float]],
    multiprocessors: int,
    ceilings: Ceilings,
) -> tuple[LaunchProfile, ...]:
    sizes, times = _launch_sizes(program, dims, multiprocessors), apportion(prefixes)
    kernels, total = {kernel.name: kernel for kernel in program.kernels}, sum(time for time, _ in times)
    launches = []
    for step, (time, interval) in zip(running_steps(program, dims, multiprocessors), times, strict=True):
        kernel = kernels[step.launch.kernel]
        flops, moved = resolve((step.flops, step.bytes), dims)
        blocks, threads = (
            math.prod(resolve(sides, sizes)) for sides in (step.launch.grid, step.launch.block)
        )
        resident = occupancy(TARGETS[program.arch], kernel.registers, threads, kernel.shared_bytes)
        filled, rates = min(blocks, multiprocessors), None
        spread = filled / multiprocessors
        if step.launch.library:  # which chooses its own grid
            blocks = threads = filled = 0
            spread, resident = 1, Occupancy(0, 0, 0, "library")
        if time > 0 and interval[0] > 0:
            rates = rates_of(flops, moved, time, ceilings)
        launches.append(
            LaunchProfile(
                line=step.line,
                kernel=kernel.name,
                choice=step.choice,
                flops=flops,
                bytes=moved,
                microseconds=time,
                interval_us=interval,
                share=time / total if total else 0.0,
                rates=rates,
                blocks=blocks,
                threads=threads,
                registers=kernel.registers,
                shared_bytes=kernel.shared_bytes,
                occupancy=resident.fraction,
                occupancy_limit=resident.limit,
                multiprocessors=filled,
                waves=blocks / (multiprocessors * max(resident.blocks, 1)),
                bound=bound_of(time, rates, spread),
            )
        )
    return tuple(launches)


def write_profile(profile: Profile, path: StrPath) -> None:
    data = to_data(profile)
    for timeline in filter(None, (case["timeline"] for case in data["cases"])):
        del timeline["tracks"]  # those are for the trace
    write_file(path, json.dumps({"format": FORMAT, **data}, indent=1) + "\n")


def write_trace(profile: Profile, path: StrPath) -> None:
    """In the Trace Event format that Perfetto opens: a track a case, with its launches end to end."""
    events: list[dict[str, object]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": profile.environment.gpu}}
    ]
    # Perfetto takes a thread that has its process's number for the main one.
    for track, case in enumerate(profile.cases, 2):
        place, start = {"pid": 1, "tid": track}, 0.0
        events.append({"ph": "M", **place, "name": "thread_name", "args": {"name": case.label}})
        for launch in case.launches:
            # Perfetto drops a slice that starts before its neighbour's end, once both are rounded to ns.
            span = {"ts": round(start, 3), "dur": max(0.0, round(launch.microseconds - 0.002, 3))}
            name = f"{launch.line}: {launch.kernel}"
            events.append(
                {"ph": "X", **place, **span, "cat": "launch", "name": name, "args": to_data(launch)}
            )
            start += launch.microseconds
    write_events(events, path)


def write_events(events: Sequence[Mapping[str, object]], path: StrPath) -> None:
    write_file(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}) + "\n")
