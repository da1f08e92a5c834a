"""Building and tuning many plans at once. What a lock file already holds is not tuned again."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue

from kimectl.base.errors import CheckError
from kimectl.base.processes import WorkerLost
from kimectl.base.targets import Target
from kimectl.bench.peers.side import first_line
from kimectl.families.table import ranked_choices
from kimectl.passes.pipeline import exact_tasks, lower
from kimectl.plan.model import Plan
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.lock import Lock
from kimectl.planner.selection import Selection, Site
from kimectl.runtime.core.device import Gpu
from kimectl.spec.model import Spec
from kimectl.tune.tuner import Tuner
from kimectl.tune.turns import GpuLock
from kimectl.tune.worker import TuningWorker
from tests.perf.compilers import Compilers, PooledCompile
from tests.perf.groups import Group, has_size
from tests.perf.races import RACES, RaceFile, RaceRecorder
from tests.perf.sharing import SharingWorker

_MOST_TUNERS, _TUNER_BYTES = 5, 12 << 30
_SPARE_CORES = 2  # for the threads that feed the GPU
# A fault costs a new process, and a hang seconds of the whole GPU. So many end a group's tuning.
_MOST_LOSSES = 4


@dataclass(frozen=True)
class BuiltPlans:
    plan: Plan
    untuned: Plan | None
    notes: tuple[str, ...]


class SuiteBuilder:
    """`make` may be called from many threads. `cleanup` ends the processes."""

    def __init__(
        self,
        gpu: Gpu,
        turns: GpuLock,
        folder: Path,
        tune: bool,
        warn: Callable[[str], None],
        cleanup: ExitStack,
    ) -> None:
        self._gpu, self._locks, self._tunes, self._warn = gpu, folder / "locks", tune, warn
        self._races = RaceFile(folder / RACES)
        self._compilers = Compilers(max(1, len(os.sched_getaffinity(0)) - _SPARE_CORES))
        cleanup.callback(self._compilers.close)
        self._tuners: SimpleQueue[SharingWorker[TuningWorker]] = SimpleQueue()
        for _ in range(max(1, min(_MOST_TUNERS, gpu.memory_bytes // _TUNER_BYTES))):
            self._tuners.put(cleanup.enter_context(SharingWorker(turns, TuningWorker, f"cuda:{gpu.ordinal}")))
        self._losses: Counter[str] = Counter()
        self._recording = threading.Lock()

    def make(self, group: Group, spec: Spec, target: Target) -> BuiltPlans:
        dims, present = spec.buckets[-1], self._gpu.target
        # So that no worker compiles them in its turn on the GPU.
        references = [
            self._compilers.submit((task, dims, ranked_choices(task, dims, present)[0], present), urgent=True)
            for task in exact_tasks(spec, target, skipped=spec.graph.buffers)
        ]
        lowered, pooled = lower(spec, target), PooledCompile(self._compilers)
        selection, untuned = Selection(spec, lowered, target, pooled), None
        lock = Lock(self._locks / target.name / f"{spec.name}.lock", must_exist=False)
        lock.apply(selection, self._warn)
        selection.choose_by_model()
        if group.held_out:
            guess = Selection(spec, lowered, target, pooled)
            guess.choose_by_model()
            untuned = assemble_plan(spec, [guess], {})
        wait(references)

        sites = [
            site
            for site in selection.sites
            if site not in selection.tuned and has_size(site.dims, group.sizes)
        ]
        notes = ["not tuned"] if sites else []
        if sites and self._tunes:
            lock.begin(selection)
            buckets = [[site for site in sites if site.dims == dims] for dims in spec.buckets]
            with ThreadPool(len(buckets)) as pool:
                notes = list(
                    filter(None, pool.map(partial(self._tune, group, selection, pooled, lock), buckets))
                )
        return BuiltPlans(assemble_plan(spec, [selection], {}), untuned, tuple(dict.fromkeys(notes)))

    def _tune(
        self, group: Group, selection: Selection, pooled: PooledCompile, lock: Lock, sites: Sequence[Site]
    ) -> str:
        """Why it stopped early, if it did."""

        def record(site: Site) -> None:
            with self._recording:
                lock.record(selection, site, self._gpu.name)

        def count_loss(error: WorkerLost | None = None) -> None:
            if error:
                self._losses[group.name] += 1
            if self._losses[group.name] >= _MOST_LOSSES:
                raise CheckError(f"{_MOST_LOSSES} of this group's candidates faulted or hung; {error or ''}")

        contested = [
            site
            for site in sites
            if len(selection.ranked(site)) > 1 or selection.choices[site].variants(site.task, site.dims)
        ]
        for site in set(sites) - set(contested):
            selection.choose(site, selection.choices[site], selection.built[site], tuned=True)
            record(site)
        if not contested:
            return ""
        pooled.compile_shortlists(selection, contested)
        worker, recorder = self._tuners.get(), RaceRecorder(selection.spec.name, pooled.choices)
        try:
            count_loss()
            worker.on_loss, worker.on_result = count_loss, recorder.hear
            for site in Tuner(worker, lambda text: self._warn(f"{selection.spec.name}: {text}")).tune(
                selection, contested
            ):
                # The races go first, since a site that is in the lock is never raced again.
                if (races := recorder.finish(site)) and not group.held_out:
                    self._races.add(races)
                record(site)
        except Exception as error:  # the cost model's choices can still be measured
            return f"tuning stopped: {first_line(error)}"
        finally:
            self._tuners.put(worker)
        return ""
