"""A run of ops as something to call. It builds a plan when a call brings sizes that none suits."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kimectl.backend.building import Request, Run, build
from kimectl.backend.calls import Call, Caller
from kimectl.backend.frozen import can_freeze, is_capturing
from kimectl.backend.nodes import symbol_of
from kimectl.backend.options import Options
from kimectl.backend.report import PlanReport, failure, log
from kimectl.base.errors import CheckError, MachineError
from kimectl.base.sizes import evaluate

_SMALLEST_BUCKET = 8
# A plan's kernels are chosen for its buckets. One that is more than this much too large is a last resort.
_MOST_SLACK = 4
_MOST_CALLS, _MOST_FAILURES = 4096, 8


class Segment:
    def __init__(self, run: Run, options: Options, report: PlanReport) -> None:
        self._run, self._options, self._report = run, options, report
        axes = run.first_axes()
        every, batches = sorted(axes), sorted(index for index in axes if axes[index] == 0)
        # The sizes that get buckets, and whether equal ones are joined. The first choice that builds is kept.
        self._choices = [(every, False), (every, True), (batches, False), ([], False)]
        self._axes = axes
        # A number is a constant of the plans, where passes can see it, until it first changes.
        self._constants: Mapping[int, Any] | None = None
        self._plans: list[Caller] = []
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._builds, self._lock = 0, threading.Lock()
        self._hopeless = ""  # why its first build failed

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return (self._calls.get(self._key(arguments)) or self._prepare(arguments))(arguments)

    def _key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        numbers = [arguments[place].item() for place in self._constants or ()]
        return *arguments[: self._run.scalar_count], *numbers

    def _prepare(self, arguments: Sequence[Any]) -> Call:
        with self._lock:
            self._follow_numbers(arguments)
            covering = [each for each in self._plans if self._covers(each, arguments)]
            plan = min(covering, key=lambda each: _volume(each.built.request.buckets), default=None)
            is_settled = True
            if not plan or not self._suits(plan, arguments):
                if is_settled := not is_capturing(self._run.device):
                    found = self._build(arguments)
                else:
                    found = "a CUDA graph was captured at sizes that had no plan yet; call it once beforehand"
                if isinstance(found, Caller):
                    plan = found
                elif not plan:
                    _note(self._report, found)
            call = plan.at(arguments) if plan else self._run.in_pytorch
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            if is_settled:
                self._calls[self._key(arguments)] = call
            return call

    def _follow_numbers(self, arguments: Sequence[Any]) -> None:
        now = {place: arguments[place].item() for place in self._run.numbers}
        before = now if self._constants is None else self._constants
        steady = {place: value for place, value in before.items() if now[place] == value}
        if len(steady) < len(before):
            self._plans, self._calls = [], {}
        self._constants = steady

    def _covers(self, plan: Caller, arguments: Sequence[Any]) -> bool:
        built, scalars = plan.built, self._run.scalar_count
        dims = {name: arguments[place] for name, place in built.dims.items()}
        return (
            all(arguments[place] == value for place, value in built.request.fixed.items() if place < scalars)
            and all(arguments[place] == arguments[first] for place, first in built.request.twins.items())
            and all(0 < arguments[place] <= most for place, most in built.request.buckets.items())
            and all(evaluate(condition.holds, dims) for condition in built.plan.conditions)
        )

    def _suits(self, plan: Caller, arguments: Sequence[Any]) -> bool:
        """A frozen plan holds a copy of the weights, so no second one is built for speed alone."""
        request = plan.built.request
        wanted = _volume(self._buckets(list(request.buckets), arguments))
        return bool(request.frozen) or _volume(request.buckets) <= _MOST_SLACK * wanted

    def _buckets(self, places: Sequence[int], arguments: Sequence[Any]) -> dict[int, int]:
        return {place: _bucket(self._run.sizes[place], arguments[place]) for place in places}

    def _request(self, bucketed: Sequence[int], joins: bool, arguments: Sequence[Any]) -> Request:
        """Dynamo gives each tensor of a cache a length of its own, but a spec must know that they agree."""
        run = self._run
        fixed = {
            place: arguments[place]
            for place in range(run.scalar_count)
            if place not in bucketed
            and (place < run.size_count or not isinstance(run.inputs[place], torch.SymInt))
        }
        frozen = [
            place for place in sorted(run.guarded) if self._options.freeze and can_freeze(arguments[place])
        ]
        if not any(
            place not in (*frozen, *run.numbers) for place in range(run.scalar_count, len(run.inputs))
        ):
            frozen = []  # a plan needs an input
        firsts = {(self._axes[place], arguments[place]): place for place in reversed(bucketed)}
        leaders = {place: firsts[self._axes[place], arguments[place]] for place in bucketed}
        twins = {place: first for place, first in leaders.items() if joins and first != place}
        buckets = self._buckets([place for place in bucketed if place not in twins], arguments)
        return Request(buckets, twins, fixed | dict(self._constants or {}), frozen)

    def _build(self, arguments: Sequence[Any]) -> Caller | str:
        """A new plan, or the reason why there is none. A run whose first build fails gets no second."""
        if self._hopeless:
            return self._hopeless
        if self._builds >= self._options.max_builds:
            return f"its sizes needed more than max_builds = {self._options.max_builds} builds"
        requests = [self._request(*choice, arguments) for choice in self._choices]
        for tried, request in enumerate(requests):
            if request in requests[:tried]:
                continue
            try:
                built = build(self._run, request, arguments, self._options)
            except (MachineError, CheckError, MemoryError):
                raise
            except Exception as error:  # PyTorch can still run it, whatever went wrong
                log.debug("a build failed", exc_info=True)
                why = failure("building its plan", error)
                continue
            plan = Caller(self._run, built, partial(_note, self._report))
            if not self._covers(plan, arguments):
                why = "its plan does not hold at the sizes of the call"
                continue
            if not self._report.builds:
                del self._choices[:tried]
            self._keep(plan)
            return plan
        self._builds += 1
        self._hopeless = "" if self._report.builds else why
        return why

    def _keep(self, plan: Caller) -> None:
        request, report = plan.built.request, plan.built.report
        if request.frozen:
            self._plans = [each for each in self._plans if not _includes(request, each.built.request)]
            self._calls = {}
        self._plans.append(plan)
        self._builds += 1
        self._report.builds.append(report)
        log.info("built the plan at %s%s", self._report.ops[0].place, report.sizes and f" for {report.sizes}")
        for warning in report.warnings:
            log.warning("kimectl: the plan at %s: %s", self._report.ops[0].place, warning)


def _note(report: PlanReport, why: str) -> None:
    """Of a call that runs in PyTorch."""
    if why not in report.failures and len(report.failures) < _MOST_FAILURES:
        report.failures.append(why)
        log.warning("kimectl: the ops from %s run in PyTorch: %s", report.ops[0].place, why)


def _volume(buckets: Mapping[int, int]) -> int:
    return math.prod(buckets.values())


def _bucket(symbolic: Any, size: int) -> int:
    """The next power of two, unless the graph holds only for less."""
    top = max(_SMALLEST_BUCKET, 1 << (size - 1).bit_length())
    most = symbolic.node.shape_env.var_to_range[symbol_of(symbolic)].upper
    return min(top, int(most)) if most.is_Integer else top


def _includes(new: Request, old: Request) -> bool:
    is_alike = (new.fixed, new.twins) == (old.fixed, old.twins) and new.buckets.keys() == old.buckets.keys()
    return is_alike and all(old.buckets[place] <= most for place, most in new.buckets.items())
