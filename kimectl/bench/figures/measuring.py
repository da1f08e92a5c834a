"""Measuring groups in order, while the plans of later ones are compiled and tuned."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

from kimectl.base.errors import KimeError
from kimectl.base.targets import TARGETS, Target
from kimectl.base.worker import Worker
from kimectl.bench.figures.groups import Group, has_size
from kimectl.bench.figures.sharing import GpuLock, SharingWorker
from kimectl.bench.figures.workshop import Made, SuiteBuilder
from kimectl.bench.peers.side import first_line
from kimectl.bench.report import Case, Method, Report
from kimectl.bench.runner import COMPILED, BenchJob, Runner
from kimectl.bench.suite import CASE_SECONDS, COMPILING_SECONDS, failed, measure
from kimectl.runtime.core.device import Gpu
from kimectl.spec.model import Spec

# An order with the notes for its case, or a case that failed before it got so far.
Entry = tuple[BenchJob, tuple[str, ...]] | Case

_PLANS_AT_ONCE = 16
_VERIFYING_SECONDS = 20.0


def measure_groups(
    groups: Sequence[Group], gpu: Gpu, locks: Path, tune: bool, warn: Callable[[str], None]
) -> Iterator[tuple[Group, Report]]:
    """Each group's report as soon as it is done. Those with torch.compile come last, and together."""
    turns, device = GpuLock(), f"cuda:{gpu.ordinal}"
    first, last = ([each for each in groups if (COMPILED in each.peers) == late] for late in (False, True))
    specs = {group.name: group.specs() for group in groups}
    with ExitStack() as cleanup:
        workshop = SuiteBuilder(gpu, turns, locks, tune, warn, cleanup)
        pool = cleanup.enter_context(ThreadPool(_PLANS_AT_ONCE))
        making: dict[tuple[str, Target], AsyncResult[Made]] = {}
        for group in first + last:
            for spec in specs[group.name]:
                if (key := (spec.name, _target(group, gpu))) not in making:
                    making[key] = pool.apply_async(workshop.make, (group, spec, key[1]))

        def entries(group: Group) -> Iterator[Entry]:
            for spec in specs[group.name]:
                yield from _entries(group, spec, making[spec.name, _target(group, gpu)])

        runner = cleanup.enter_context(SharingWorker(turns, Runner, device))
        runner.call(CASE_SECONDS, Runner.load, list({peer for group in first for peer in group.peers}))
        ceilings = runner.call(CASE_SECONDS, Runner.ceilings)

        def report(cases: Sequence[Case], worker: Worker[Runner]) -> Report:
            return Report(worker.call(CASE_SECONDS, Runner.environment), Method(), ceilings, tuple(cases))

        for group in first:
            yield group, report([_case(runner, entry) for entry in entries(group)], runner)
        late = {
            group.name: [(entry, SharingWorker(turns, Runner, device)) for entry in entries(group)]
            for group in last
        }
        _rehearse(late, cleanup)
        for group in last:
            cases = [_case(worker, entry) for entry, worker in late[group.name]]
            yield group, report(cases, late[group.name][-1][1])


def _target(group: Group, gpu: Gpu) -> Target:
    return TARGETS[gpu.target.name.removesuffix("a")] if group.portable else gpu.target


def _entries(group: Group, spec: Spec, making: "AsyncResult[Made]") -> list[Entry]:
    buckets = [dims for dims in spec.buckets if has_size(dims, group.sizes)]
    try:
        made = making.get()
    except Exception as error:  # whatever it is, the other plans are still measured
        return [failed(spec.name, dims, f"it did not build: {first_line(error)}") for dims in buckets]
    return [
        (BenchJob(made.plan, dims, peers=group.peers, untuned=made.untuned), made.notes) for dims in buckets
    ]


def _case(worker: Worker[Runner], entry: Entry) -> Case:
    if isinstance(entry, Case):
        return entry
    order, notes = entry
    try:
        (case,) = measure(worker, order, _VERIFYING_SECONDS)
    except KimeError as error:
        case = failed(order.plan.name, order.dims, first_line(error))
    return replace(case, notes=(*notes, *case.notes))


def _rehearse(late: Mapping[str, Sequence[tuple[Entry, Worker[Runner]]]], cleanup: ExitStack) -> None:
    """torch.compile needs a core for up to a minute, so each case has a process, and all compile at once."""
    lock = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kimectl-")), "gpu")
    pairs = [(entry, cleanup.enter_context(worker)) for own in late.values() for entry, worker in own]

    def rehearse(entry: Entry, worker: Worker[Runner]) -> None:
        if not isinstance(entry, Case):
            with suppress(KimeError):  # the race tries again, and reports it
                worker.call(COMPILING_SECONDS, Runner.rehearse, entry[0], lock)

    with ThreadPool(max(1, len(pairs))) as pool:
        pool.starmap(rehearse, pairs)
