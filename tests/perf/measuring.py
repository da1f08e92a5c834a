"""Measuring groups in order, while the plans of later ones are compiled and tuned."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

from kimectl.base.errors import KimeError
from kimectl.base.processes import Worker
from kimectl.base.targets import TARGETS, Target
from kimectl.bench.peers.side import first_line
from kimectl.bench.report import Case, Report
from kimectl.bench.runner import CASE_SECONDS, COMPILED, COMPILING_SECONDS, BenchJob, failed, measure
from kimectl.measure.method import Method
from kimectl.runtime.core.device import Gpu
from kimectl.spec.model import Spec
from kimectl.tune.turns import GpuLock
from tests.perf.building import BuiltPlans, SuiteBuilder
from tests.perf.groups import Group, has_size
from tests.perf.sharing import SharingWorker
from tests.perf.worker import UNTUNED, FiguresWorker, separate_untuned

_PLANS_AT_ONCE = 16
_VERIFYING_SECONDS = 20.0


@dataclass(frozen=True)
class _Ready:
    job: BenchJob
    built: BuiltPlans


Entry = _Ready | Case  # a case here is one that failed to build


def measure_groups(
    groups: Sequence[Group], gpu: Gpu, folder: Path, tune: bool, warn: Callable[[str], None]
) -> Iterator[tuple[Group, Report]]:
    """Each group's report as soon as it is done. Those with torch.compile come last, and together.

    The locks and the tuner's races go into `folder`.
    """
    turns, device = GpuLock(), f"cuda:{gpu.ordinal}"
    first, last = ([each for each in groups if (COMPILED in each.peers) == late] for late in (False, True))
    specs = {group.name: group.specs() for group in groups}
    with ExitStack() as cleanup:
        builder = SuiteBuilder(gpu, turns, folder, tune, warn, cleanup)
        pool = cleanup.enter_context(ThreadPool(_PLANS_AT_ONCE))
        making: dict[tuple[str, Target], AsyncResult[BuiltPlans]] = {}
        for group in first + last:
            for spec in specs[group.name]:
                if (key := (spec.name, _target(group, gpu))) not in making:
                    making[key] = pool.apply_async(builder.make, (group, spec, key[1]))

        def entries(group: Group) -> Iterator[Entry]:
            for spec in specs[group.name]:
                yield from _entries(group, spec, making[spec.name, _target(group, gpu)])

        runner = cleanup.enter_context(SharingWorker(turns, FiguresWorker, device))
        runner.call(CASE_SECONDS, FiguresWorker.load, list({peer for group in first for peer in group.peers}))
        ceilings = runner.call(CASE_SECONDS, FiguresWorker.ceilings)

        def report(cases: Sequence[Case], worker: Worker[FiguresWorker]) -> Report:
            return Report(
                worker.call(CASE_SECONDS, FiguresWorker.environment), Method(), ceilings, tuple(cases)
            )

        for group in first:
            yield group, report([_case(runner, entry) for entry in entries(group)], runner)
        late = {
            group.name: [(entry, SharingWorker(turns, FiguresWorker, device)) for entry in entries(group)]
            for group in last
        }
        _rehearse(late, cleanup)
        for group in last:
            cases = [_case(worker, entry) for entry, worker in late[group.name]]
            yield group, report(cases, late[group.name][-1][1])


def _target(group: Group, gpu: Gpu) -> Target:
    return TARGETS[gpu.target.name.removesuffix("a")] if group.portable else gpu.target


def _entries(group: Group, spec: Spec, making: "AsyncResult[BuiltPlans]") -> list[Entry]:
    buckets = [dims for dims in spec.buckets if has_size(dims, group.sizes)]
    try:
        made = making.get()
    except Exception as error:  # whatever it is, the other plans are still measured
        return [failed(spec.name, dims, f"it did not build: {first_line(error)}") for dims in buckets]
    peers = (UNTUNED, *group.peers) if made.untuned else group.peers
    return [_Ready(BenchJob(made.plan, dims, peers=peers), made) for dims in buckets]


def _case(worker: Worker[FiguresWorker], entry: Entry) -> Case:
    if isinstance(entry, Case):
        return entry
    job, untuned = entry.job, entry.built.untuned
    try:
        if untuned:
            worker.call(CASE_SECONDS, FiguresWorker.set_untuned, untuned)
        (case,) = measure(worker, job, _VERIFYING_SECONDS)
    except KimeError as error:
        case = failed(job.plan.name, job.dims, first_line(error))
    case = replace(case, notes=(*entry.built.notes, *case.notes))
    return separate_untuned(case) if untuned else case


def _rehearse(late: Mapping[str, Sequence[tuple[Entry, Worker[FiguresWorker]]]], cleanup: ExitStack) -> None:
    """torch.compile needs a core for up to a minute, so each case has a process, and all compile at once."""
    lock = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kimectl-")), "gpu")
    pairs = [(entry, cleanup.enter_context(worker)) for own in late.values() for entry, worker in own]

    def rehearse(entry: Entry, worker: Worker[FiguresWorker]) -> None:
        if not isinstance(entry, Case):
            with suppress(KimeError):  # the race tries again, and reports it
                worker.call(COMPILING_SECONDS, FiguresWorker.rehearse, entry.job, lock)

    with ThreadPool(max(1, len(pairs))) as pool:
        pool.starmap(rehearse, pairs)
