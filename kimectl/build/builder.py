"""From a spec to a plan, with tuning if it is asked for."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol, Self, TypeVar

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import StrPath
from kimectl.base.targets import Target, best_target, parse_target
from kimectl.families.table import LAST_RESORTS, Choice
from kimectl.ir import ops
from kimectl.passes.pipeline import lower
from kimectl.plan.model import Plan
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.kernels import Built, Progress
from kimectl.planner.lock import Lock
from kimectl.planner.selection import Selection, Site, compile_locally, twins
from kimectl.runtime.core.device import find_gpu, present_target
from kimectl.spec.model import Spec
from kimectl.tensorio.values import Values

Item = TypeVar("Item")
Result = TypeVar("Result")

# A lock file's path, None for the one beside the spec if there is one, or False for none.
LockOption = StrPath | Literal[False] | None


@dataclass(frozen=True)
class LockFile:
    path: StrPath
    named: bool  # by the user. Only then must it exist, and only then does tuning write it.
    quiet: bool = False  # its stale and missing entries are to be expected


def lock_beside(spec: StrPath) -> Path:
    return Path(spec).with_suffix(".lock")


def find_lock(spec: StrPath, option: LockOption, overridden: bool = False) -> LockFile | None:
    """The one rule by which every command builds a spec. `overridden` is whether its dims are."""
    if option is False:
        return None
    if option is not None:
        return LockFile(option, named=True)
    path = lock_beside(spec)
    return LockFile(path, named=False, quiet=overridden) if os.path.lexists(path) else None


class Executor(Protocol):
    """Where a build's kernels are compiled and tuned."""

    targets: list[Target]

    def compile(
        self, wanted: Sequence[tuple[Site, Choice]], target: Target, progress: Progress | None
    ) -> list[Built | InputError]:
        """Each choice's kernel, or the reason why it has none."""

    def gpu_for(self, target: Target, lock: StrPath | None) -> str | None:
        """The GPU model that is to tune this target and add to `lock`, if any is."""

    def tune(self, selection: Selection, sites: Sequence[Site]) -> Iterator[Site]:
        """Gives each site its fastest choice, and yields it."""

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Runs builds, as many at once as it has room for."""

    def close(self) -> None: ...


class LocalExecutor:
    """This machine's cores, and one tuning worker on `device` if one is given."""

    def __init__(
        self,
        warn: Callable[[str], None],
        progress: Progress | None,
        targets: list[Target],
        device: str | None,
    ) -> None:
        self._cleanup = ExitStack()
        try:
            self._gpu = None if device is None else find_gpu(device)
        except MachineError as error:
            advice = "tuning needs one, but its choices can be reused anywhere with --lock"
            raise MachineError(f"{error}; {advice}") from None
        self.targets = targets or [self._gpu.target if self._gpu else present_target()]
        self._tuned_target = self._gpu and best_target(self._gpu.capability, self.targets)
        if self._gpu:
            from kimectl.base.processes import Worker
            from kimectl.tune.tuner import Tuner
            from kimectl.tune.worker import TuningWorker

            if not self._tuned_target:
                raise MachineError(
                    f"tuning runs on the {self._gpu.name}, which needs --arch {self._gpu.target.name}"
                )
            worker = self._cleanup.enter_context(Worker(TuningWorker, f"cuda:{self._gpu.ordinal}"))
            self._tuner = Tuner(worker, warn, progress)

    def compile(
        self, wanted: Sequence[tuple[Site, Choice]], target: Target, progress: Progress | None
    ) -> list[Built | InputError]:
        return compile_locally(wanted, target, progress)

    def gpu_for(self, target: Target, lock: StrPath | None) -> str | None:
        return self._gpu.name if self._gpu and target == self._tuned_target else None

    def tune(self, selection: Selection, sites: Sequence[Site]) -> Iterator[Site]:
        return self._tuner.tune(selection, sites)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(work, items)

    def close(self) -> None:
        self._cleanup.close()


class Builder:
    """Builds any number of plans with the same options, and one executor."""

    def __init__(
        self,
        warn: Callable[[str], None],
        progress: Progress | None = None,
        arch: str | Sequence[str] | None = None,
        tune: bool = False,
        device: str = "cuda",
        cluster: str | None = None,
        gpu: str | Sequence[str] | None = None,
    ) -> None:
        self._warn, self._progress = warn, progress
        self.tunes = tune
        names = str(arch).split(",") if isinstance(arch, str | int) else arch
        targets = list(dict.fromkeys(parse_target(str(name)) for name in names or ()))
        if gpu and not (tune and cluster):
            raise InputError("--gpu chooses among a cluster's GPUs, so it needs --cluster and --tune")
        self.executor: Executor
        if cluster is None:
            self.executor = LocalExecutor(warn, progress, targets, device if tune else None)
        else:
            from kimectl.build.cluster.executor import ClusterExecutor

            models = [gpu] if isinstance(gpu, str) else gpu or ()
            self.executor = ClusterExecutor(warn, progress, targets, tune, cluster, models)

    def build(
        self, spec: Spec, values: Mapping[str, Values] | None = None, lock: LockFile | None = None
    ) -> Plan:
        named = Lock(lock.path, must_exist=not self.tunes) if lock and lock.named else None
        selections = [
            Selection(spec, lower(spec, target), target, self.executor.compile)
            for target in self.executor.targets
        ]
        for index, selection in enumerate(selections):
            gpu = self.executor.gpu_for(selection.target, named.path if named else None)
            if gpu is None:
                if lock:
                    record = named or Lock(lock.path, must_exist=True)
                    selections[index] = selection = self._as_locked(selection, record)
                    self._apply(lock, record, selection)
                _choose_library(selection)
                selection.choose_by_model(self._progress)
            else:
                self._tune(selection, named, gpu)
            if spec.cublaslt and not any(map(selection.library_choices, selection.sites)):
                self._warn(
                    f"{spec.name} has `cublaslt: true`, but no launch that the library can do whole on "
                    f"{selection.target.name}; remove it"
                )
            if slow := [site for site in selection.sites if selection.choices[site].family in LAST_RESORTS]:
                self._warn(
                    f"{slow[0].task.place}: there is no tensor-core kernel for this "
                    f"{slow[0].task.factors[0].dtype} {slow[0].task.op} on {selection.target.name}; "
                    "the plain one is right, but slow"
                )
        return assemble_plan(spec, selections, values or {})

    def _as_locked(self, selection: Selection, record: Lock) -> Selection:
        """A lock's choices for a weight gradient are for so many parts, and 0.1.0 counted those otherwise."""
        if all(site.task.op is not ops.WGRAD_PARTS for site in selection.sites):
            return selection
        spec, target = replace(selection.spec, widest_parts=True), selection.target
        earlier = Selection(spec, lower(spec, target), target, self.executor.compile)
        return max(selection, earlier, key=record.count)

    def _apply(self, lock: LockFile, record: Lock, selection: Selection) -> None:
        warn = (lambda message: None) if lock.quiet else self._warn
        record.apply(selection, warn)
        if absent := [site for site in selection.sites if site not in selection.tuned]:
            advice = "add --tune" if lock.named else "`kimectl compile --tune --locks` records one"
            warn(
                f"{lock.path} has no {selection.target.name} choice for {absent[0]} ({len(absent)} such); "
                f"{advice}"
            )

    def _tune(self, selection: Selection, record: Lock | None, gpu: str) -> None:
        if record:
            record.apply(selection, self._warn)
        selection.choose_by_model(self._progress)
        groups = twins(record.begin(selection) if record else selection.sites)
        for site in self.executor.tune(selection, list(groups)):
            for twin in groups[site]:
                selection.choose(twin, selection.choices[site], selection.built[site], tuned=True)
                if record:
                    record.record(selection, twin, gpu)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.executor.close()


def _choose_library(selection: Selection) -> None:
    """Where a spec asks for cuBLASLt and nothing was measured, it gets the library's own first choice."""
    wanted = [
        (site, choice)
        for site in selection.sites
        if site not in selection.choices
        for choice in selection.library_choices(site)[:1]
    ]
    for (site, choice), built in zip(wanted, selection.build(wanted), strict=True):
        if isinstance(built, InputError):
            raise built
        selection.choose(site, choice, built)
