"""Running a plan with its markers on: verified, timed beside the plain plan, and read back.

A first run has room for no marks, and so only counts them. The second has memory to match.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import CheckError, InputError
from kimectl.base.processes import Worker, WorkerLost
from kimectl.base.sizes import MULTIPROCESSORS, ceil_div, resolve
from kimectl.bench.runner import BenchJob, BenchWorker
from kimectl.measure.timing import Replay, graph_replay, rotating_calls, rough_microseconds
from kimectl.nvrtc.limits import WARP_THREADS
from kimectl.plan.launch import Launch
from kimectl.plan.layers import any_round
from kimectl.plan.model import Movers, Program, Step
from kimectl.planner.kernels import Progress
from kimectl.profile.breakdown import Profile
from kimectl.profile.profiler import CASE_SECONDS
from kimectl.profile.timeline.layout import RECORD_BYTES, Layout, fitted
from kimectl.profile.timeline.marking import Marked, mark_kernels
from kimectl.profile.timeline.model import LaunchTime, Timeline
from kimectl.profile.timeline.records import Written, decode
from kimectl.runtime.arrays import download
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core.device import Gpu
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.verify.buffers import Enqueue
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.tools import DeviceTools

CALLS = 2  # that are kept


@dataclass(frozen=True)
class Chain:
    """A call's steps, and for those that record, by their places, their kernels and their grids."""

    program: Program  # with the call's bucket alone
    marked: Mapping[int, Marked]
    grids: Mapping[int, Layout]
    notes: tuple[str, ...]

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.program.call_steps(self.program.buckets[0])

    def launches(self, layouts: Mapping[int, Layout], addresses: Mapping[int, int]) -> list[Launch]:
        launches = [step.launch for step in self.steps]
        for place, layout in layouts.items():
            launch = replace(launches[place], kernel=self.marked[place].kernel.name)
            launches[place] = layout.recording(launch, addresses[place])
        return launches

    def program_of(self, launches: Sequence[Launch]) -> Program:
        steps, movers = (
            [replace(step, launch=each) for step, each in zip(self.steps, launches, strict=True)],
            None,
        )
        if self.program.movers:
            movers, steps = Movers(steps[0], steps[-1]), steps[1:-1]
        added = {each.kernel.name: each.kernel for each in self.marked.values()}
        bucket = replace(self.program.buckets[0], steps=tuple(steps))
        return replace(
            self.program, kernels=(*self.program.kernels, *added.values()), buckets=(bucket,), movers=movers
        )


def chain_of(job: BenchJob, program: Program, folder: Path, multiprocessors: int) -> Chain:
    """Compiles what the call launches. It needs no GPU."""
    bucket = program.buckets[find_bucket(program.buckets, job.dims)]
    steps, kernels = program.call_steps(bucket), {kernel.name: kernel for kernel in program.kernels}
    markings = mark_kernels(job.plan, program, [step.launch.kernel for step in steps], folder)
    marked, grids, notes = {}, {}, []
    for place, step in enumerate(steps):
        dims = bucket.dims if program.movers and place else job.dims
        sizes = {**job.plan.state_dims, **dims, MULTIPROCESSORS: multiprocessors}
        blocks, threads = (math.prod(resolve(each, sizes)) for each in (step.launch.grid, step.launch.block))
        marking, line = markings[step.launch.kernel], any_round(step.line)
        if isinstance(marking, str):
            notes.append(f"line '{line}' is not recorded: {marking}")
        elif blocks:
            marked[place], grids[place] = marking, Layout(blocks, ceil_div(threads, WARP_THREADS))
            share = ceil_div(blocks, multiprocessors)
            if harm := marking.harm(kernels[step.launch.kernel], program.arch, threads, share):
                notes.append(f"with markers, line '{line}' {harm}")
    if not marked:
        raise InputError(f"{job.plan.name} has no launch that can record a timeline; {'; '.join(notes)}")
    return Chain(replace(program, buckets=(bucket,)), marked, grids, tuple(dict.fromkeys(notes)))


def add_timelines(
    profile: Profile,
    jobs: Sequence[BenchJob],
    chains: Sequence[Chain],
    gpu: Gpu,
    apart: bool,
    progress: Progress | None = None,
) -> Profile:
    cases = list(profile.cases)
    with Worker(BenchWorker, f"cuda:{gpu.ordinal}") as worker:
        for index, (case, job, chain) in enumerate(zip(profile.cases, jobs, chains, strict=True)):
            if progress:
                progress("recording", index, len(jobs))
            try:
                if not case.failure:
                    cases[index] = replace(
                        case, timeline=worker.call(CASE_SECONDS, record, job, chain, apart)
                    )
            except WorkerLost as error:
                cases[index] = replace(case, failure=f"with markers, {error}")
    return replace(profile, cases=tuple(cases))


class _Records:
    """Memory for one call's."""

    def __init__(self, tools: DeviceTools, chain: Chain, wanted: Mapping[int, Layout]) -> None:
        self.layouts = dict(zip(wanted, fitted(list(wanted.values())), strict=True))
        *starts, size = itertools.accumulate(
            (each.records * RECORD_BYTES for each in self.layouts.values()), initial=0
        )
        self._tools, self._starts, self._memory = tools, starts, DeviceMemory(size, "the timeline's records")
        tools.set_bytes(self._memory.address, 0, size)
        addresses = {place: self._memory.address + start for place, start in zip(wanted, starts, strict=True)}
        self.launches = chain.launches(self.layouts, addresses)

    def read(self) -> dict[int, Array]:
        words = np.empty(self._memory.bytes // 4, np.uint32)
        download(words, self._memory.address, self._tools.stream.handle)
        return dict(
            zip(self.layouts, np.split(words, [start // 4 for start in self._starts[1:]]), strict=True)
        )


def record(runner: BenchWorker, job: BenchJob, chain: Chain, apart: bool) -> Timeline:
    tools, counts = runner.tools, _Records(runner.tools, chain, chain.grids)
    plan = replace(job.plan, programs=(chain.program_of(counts.launches),))
    tested = PlanUnderTest(plan, runner.reference(job), job.rotation_on(tools.gpu, apart), apart)
    if fault := tested.verify().fault:
        raise CheckError(fault)
    wanted = {}
    for place, words in counts.read().items():
        layout = counts.layouts[place]
        most = int(layout.marks_made(layout.table(words)).max(initial=0))
        wanted[place] = replace(layout, marks=most + ceil_div(most, 4))  # another call may make a few more

    # The calls around those that are kept record too, so that all run the same code at the same pace.
    memories = [_Records(tools, chain, wanted) for _ in range(1 + CALLS)]
    spare, *kept = memories
    around, *own = (tested.launching(each.launches) for each in memories)
    plain_kernels = {step.launch.kernel for step in chain.steps}
    for kernel in chain.program.kernels:
        if kernel.name in plain_kernels:
            tested.code.add(kernel)
    plain = tested.launching([step.launch for step in chain.steps])
    replays = {"plain": _replay(tested, plain, []), "marked": _replay(tested, around, own)}
    race = runner.timer.race_apart if apart else runner.timer.race
    samples = race(replays, job.method.rounds, job.method.sample_ms)
    runner.timer.sample(replays["marked"], 1)  # its outputs are then the last
    calls = [each.read() for each in kept]
    tested.enqueue = around
    if fault := tested.judge_again().fault:
        raise CheckError(f"after many calls, {fault}")

    steps = chain.steps
    resolution, found = decode(
        [
            Written(call, steps[at].line, steps[at].launch.kernel, layout, chain.marked[at].markers, each[at])
            for call, each in enumerate(calls, 1)
            for at, layout in spare.layouts.items()
        ]
    )
    launches = tuple(launch for launch, _ in found)
    return Timeline(
        apart=apart,
        plain_us=median(samples["plain"]),
        recorded_us=median(samples["marked"]),
        resolution_ns=resolution,
        launches=launches,
        notes=(*chain.notes, *losses(launches, CALLS * len(wanted))),
        tracks=tuple(tracks for _, tracks in found),
    )


def _replay(tested: PlanUnderTest, usual: Enqueue, kept: Sequence[Enqueue]) -> Replay:
    """A graph of successive calls, in which those that are kept have neighbours on both sides."""
    guarded = tested.guarded
    calls = rotating_calls(guarded, rough_microseconds(tested.flops, tested.bytes))
    calls *= ceil_div(CALLS + 2, len(calls))
    enqueues = [*[usual] * (len(calls) - len(kept) - 1), *kept, usual]

    def enqueue_all() -> None:
        for enqueue, addresses in zip(enqueues, calls, strict=True):
            enqueue(addresses)
            guarded.end_call()

    return graph_replay(guarded.reference.tools, enqueue_all, len(calls))


def losses(launches: Sequence[LaunchTime], expected: int) -> list[str]:
    notes = {}
    for each in launches:
        line = any_round(each.line)
        if each.recorded_blocks < each.blocks:
            notes[line, "blocks"] = (
                f"line '{line}' records {each.recorded_blocks} of its {each.blocks} blocks"
            )
        if each.dropped_records:
            notes[line, "records"] = f"line '{line}' dropped {each.dropped_records} records in a launch"
    silent = expected - len(launches)
    return [*notes.values(), *([f"{silent} launches recorded no warp's start and end"] if silent else [])]
