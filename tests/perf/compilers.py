"""Processes that compile candidates ahead of need, and serve first whatever a tuner is waiting for.

Threads would not do: writing a source and reading its result is Python, and thousands are compiled.
"""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from queue import PriorityQueue

from kimectl.base.errors import InputError, KimeError
from kimectl.base.processes import Worker
from kimectl.base.targets import Target
from kimectl.families.table import Choice
from kimectl.families.task import Dims, Task
from kimectl.plan.launch import Launch
from kimectl.planner.kernels import Built, Progress, build
from kimectl.planner.selection import Selection, Site
from kimectl.tune.tuner import shortlist

Outcome = Future[Built | InputError]
Request = tuple[Task, Dims, Choice, Target]

_KERNEL_SECONDS = 300.0


def _build(_: object, task: Task, dims: Dims, choice: Choice, target: Target) -> list[Built | InputError]:
    (built,) = build([(choice.kernel(task, target), dims)])
    return [replace(built, kernel=replace(built.kernel, ptx="")) if isinstance(built, Built) else built]


class Compilers:
    def __init__(self, count: int) -> None:
        self._queue: PriorityQueue[tuple[int, int, Request | None, Outcome]] = PriorityQueue()
        self._numbers, self._count = itertools.count(), count
        for _ in range(count):
            threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, request: Request, urgent: bool) -> Outcome:
        outcome: Outcome = Future()
        self._queue.put((1 if urgent else 2, next(self._numbers), request, outcome))
        return outcome

    def close(self) -> None:
        for _ in range(self._count):
            self._queue.put((0, next(self._numbers), None, Future()))

    def _serve(self) -> None:
        with Worker(object) as worker:
            while (entry := self._queue.get())[2]:
                _, _, request, outcome = entry
                assert request
                try:
                    outcome.set_result(worker.call(_KERNEL_SECONDS, _build, *request)[0])
                except KimeError as error:
                    outcome.set_result(InputError(str(error)))


class PooledCompile:
    """One selection's compile function. `choices` tells which choice each launch that it built is of."""

    def __init__(self, compilers: Compilers) -> None:
        self._compilers = compilers
        self.choices: dict[tuple[Site, Launch], Choice] = {}
        self._early: dict[tuple[Site, str], Outcome] = {}

    def compile_shortlists(self, selection: Selection, sites: Sequence[Site]) -> None:
        outcomes = {
            (site, str(choice)): self._submit(site, choice, selection.target, urgent=False)
            for site in sites
            for choice in shortlist(selection.ranked(site))
        }
        wait(outcomes.values())
        self._early |= outcomes

    def __call__(
        self, wanted: Sequence[tuple[Site, Choice]], target: Target, progress: Progress | None
    ) -> list[Built | InputError]:
        outcomes = [
            self._early.pop(key)
            if (key := (site, str(choice))) in self._early
            else self._submit(site, choice, target, urgent=True)
            for site, choice in wanted
        ]
        results = [outcome.result() for outcome in outcomes]
        for (site, choice), built in zip(wanted, results, strict=True):
            if isinstance(built, Built):
                self.choices.setdefault((site, built.launch), choice)
        return results

    def _submit(self, site: Site, choice: Choice, target: Target, urgent: bool) -> Outcome:
        return self._compilers.submit((site.task, site.dims, choice, target), urgent)
