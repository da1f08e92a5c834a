"""The executor that sends a build's jobs to a cluster. Locks, weights and the plan stay here."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.targets import Target
from kimectl.build.cluster.connection import Connection
from kimectl.build.cluster.jobs import RemoteCompile, RemoteTuning
from kimectl.build.cluster.source_bundle import pack
from kimectl.build.cluster.workers import choose_models
from kimectl.families.table import Choice
from kimectl.nvrtc.model import Job
from kimectl.planner.kernels import Built, Progress
from kimectl.planner.lock import read_entries
from kimectl.planner.selection import Selection, Site
from kimectl.runtime.core.device import present_target

Item = TypeVar("Item")
Result = TypeVar("Result")

_SPECS_AT_ONCE = 16


def check_lock(lock: StrPath, target: Target, model: str) -> None:
    """A resumed run keeps a lock's finished entries, so another model's would end up in the plan."""
    for entry in read_entries(lock):
        if entry.arch == target.name and entry.gpu != model:
            raise InputError(
                f"{lock} has {target.name} choices from the {entry.gpu}, and the cluster would "
                f"tune on the {model}; keep a lock for each model, or delete this one"
            )


class ClusterExecutor:
    def __init__(
        self,
        warn: Callable[[str], None],
        progress: Progress | None,
        targets: list[Target],
        tune: bool,
        address: str,
        models: Sequence[str],
    ) -> None:
        self._warn, self._progress = warn, progress
        self._connection = Connection(address, tune)
        try:
            gpus = [member.gpu for member in self._connection.members(tune).values() if member.gpu]
            self._models = choose_models(gpus, targets, models) if tune else {}
        except BaseException:
            self.close()
            raise
        self.targets = targets or list(self._models) or [present_target()]

    def compile(
        self, wanted: Sequence[tuple[Site, Choice]], target: Target, progress: Progress | None
    ) -> list[Built | InputError]:
        requests = [(choice.kernel(site.task, target), site.dims) for site, choice in wanted]
        places: dict[Job, list[int]] = defaultdict(list)
        for index, (recipe, _) in enumerate(requests):
            places[recipe.job].append(index)
        jobs = {job: RemoteCompile(pack(job), [requests[index] for index in places[job]]) for job in places}
        results: dict[int, Built | InputError] = {}
        for job, built in self._connection.run(jobs):
            results.update(zip(places[job], built, strict=True))
            if progress:
                progress("compiling", len(results), len(requests))
        return [results[index] for index in range(len(requests))]

    def gpu_for(self, target: Target, lock: StrPath | None) -> str | None:
        model = self._models.get(target)
        if model and lock and Path(lock).exists():
            check_lock(lock, target, model)
        return model

    def tune(self, selection: Selection, sites: Sequence[Site]) -> Iterator[Site]:
        buckets: dict[str, list[Site]] = defaultdict(list)
        for site in sites:
            buckets[site.bucket].append(site)
        jobs = {bucket: RemoteTuning.of(selection, own) for bucket, own in buckets.items()}
        done = 0
        if self._progress:
            self._progress("tuning", done, len(sites))
        for bucket, (winners, warnings) in self._connection.run(jobs, self._models[selection.target]):
            for warning in warnings:
                self._warn(warning)
            for site, winner in zip(buckets[bucket], winners, strict=True):
                selection.choose(site, *winner, tuned=True)
                yield site
            done += len(winners)
            if self._progress:
                self._progress("tuning", done, len(sites))

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        pool = ThreadPoolExecutor(_SPECS_AT_ONCE, "kimectl-spec")
        try:
            yield from pool.map(work, items)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # closing the connection ends those under way

    def close(self) -> None:
        self._connection.close()
