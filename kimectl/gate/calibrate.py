"""The gate's own error rates on this GPU: code against itself, and against itself with slower kernels.

Each run is a whole gate, with processes of its own.
"""

import math
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Protocol

from kimectl.base.errors import CheckError, MachineError
from kimectl.base.files import KERNELS
from kimectl.base.processes import Worker
from kimectl.base.sizes import ceil_div
from kimectl.gate.delays import delayed, fit_delays
from kimectl.gate.matching import match_plans
from kimectl.gate.sides import Side
from kimectl.gate.timed import Comparison, Measure, PairSamples, StoppingRule, describe, race
from kimectl.gate.verdicts import Check, Judgement, Verdict
from kimectl.measure.sensors import Conditions
from kimectl.plan.model import Plan

PRODUCTS = Path(__file__).parent / "calibration"
TRITON = KERNELS / "bench/calibration.py"
SELF, BUSY, SLOWED = "self", "busy", "slowed"
SLOWED_SHARE = 0.3  # slowed runs for each of the others
BUSY_PERIOD = 8  # one run in so many has a neighbour
MOST_UNDECIDED = 0.10
LEAST_CAUGHT = 0.95

_BURST_BYTES, _LONGEST_BURST_SECONDS = 256 << 20, 0.05
_START_SECONDS = 120.0

Delays = Sequence[int]  # in cycles, for each case; none for code against itself


class Subject(Protocol):
    """The cases that are gated."""

    @property
    def cases(self) -> int: ...
    @property
    def can_be_slowed(self) -> bool: ...
    def gate(self, delays: Delays, rule: StoppingRule) -> tuple[Sequence[Check], Sequence[Conditions]]: ...
    def samples(self, delays: Delays) -> Sequence[Sequence[PairSamples]]:
        """Each case's, from one process for each placement of the sides."""


class Plans:
    can_be_slowed = True

    def __init__(self, plans: Mapping[str, Plan], measure: Measure) -> None:
        self._matches, self._measure = match_plans(plans, plans)[0], measure
        self.cases = len(self._matches)

    def _comparisons(self, delays: Delays) -> list[Comparison]:
        return [
            Comparison(
                each.plan, each.dims, each.new, delayed(each.new, each.dims, cycles) if cycles else each.new
            )
            for each, cycles in zip(self._matches, delays or [0] * self.cases, strict=True)
        ]

    def gate(self, delays: Delays, rule: StoppingRule) -> tuple[Sequence[Check], Sequence[Conditions]]:
        found, conditions = race(self._comparisons(delays), rule, self._measure)
        return [check for (check,) in found], conditions

    def samples(self, delays: Delays) -> Sequence[Sequence[PairSamples]]:
        comparisons = self._comparisons(delays)
        return [self._measure(comparisons, seed)[0] for seed in range(2)]


class Cases:
    """A Python file's. Only the bundled Triton kernels have a place for a delay."""

    def __init__(self, side: Side) -> None:
        from kimectl.gate.callables import CaseSides
        from kimectl.gate.paired_timing import NEW

        self._side, self.can_be_slowed = side, side.path == TRITON
        with CaseSides(side, side, lambda *_: None) as sides:
            self._listed = sides.cases(NEW)
        self.cases = len(self._listed)

    @contextmanager
    def _new(self, delays: Delays) -> Iterator[Side]:
        if not delays:
            yield self._side
            return
        with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
            path = Path(folder, "slowed.py")
            path.write_text(f"{TRITON.read_text()}\nDELAYS = {list(delays)}\n")
            yield replace(self._side, path=path)

    def gate(self, delays: Delays, rule: StoppingRule) -> tuple[Sequence[Check], Sequence[Conditions]]:
        from kimectl.gate.callables import CaseSides, judge_cases

        with self._new(delays) as new, CaseSides(self._side, new, lambda *_: None) as sides:
            judgement = judge_cases(sides, rule, sides.time, must_match=True)
        return judgement.checks, judgement.conditions

    def samples(self, delays: Delays) -> Sequence[Sequence[PairSamples]]:
        from kimectl.gate.callables import CasePair, CaseSides

        pairs = [CasePair(each.name, each.dims, each, each) for each in self._listed]
        with self._new(delays) as new, CaseSides(self._side, new, lambda *_: None, pairs=2) as sides:
            sides.load()
            return [sides.time(pairs, seed)[0] for seed in (1, 2)]


class _Neighbour:
    """Keeps the GPU busy for about half of the time, in bursts of random lengths."""

    def __init__(self) -> None:
        self._working = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def is_working(self) -> bool:
        return self._working.wait(_START_SECONDS / 2) and self._thread.is_alive()

    def _work(self) -> None:
        from kimectl.runtime.core.resources import DeviceMemory
        from kimectl.verify.tools import DeviceTools

        tools, random = DeviceTools(), Random()
        memory = DeviceMemory(_BURST_BYTES, "a neighbour's work")
        while True:
            end = time.perf_counter() + random.uniform(0, _LONGEST_BURST_SECONDS)
            while time.perf_counter() < end:
                for _ in range(16):
                    tools.read_through(memory.address, memory.bytes)
                tools.stream.synchronize()
            self._working.set()
            time.sleep(random.uniform(0, _LONGEST_BURST_SECONDS))


@contextmanager
def busy_gpu() -> Iterator[None]:
    def expect_work() -> None:
        if not neighbour.call(_START_SECONDS, _Neighbour.is_working):
            raise MachineError("a second process cannot keep the GPU busy; is the GPU in exclusive mode?")

    with Worker(_Neighbour) as neighbour:
        expect_work()
        yield
        expect_work()


def schedule(count: int, subject: Subject) -> list[str]:
    """The kind of each run, for at least `count` comparisons of code with itself."""
    runs = ceil_div(count, subject.cases)
    slowed = math.ceil(runs * SLOWED_SHARE) if subject.can_be_slowed else 0
    return [SELF if number % BUSY_PERIOD else BUSY for number in range(1, runs + 1)] + [SLOWED] * slowed


def calibrate(
    subject: Subject, kinds: Sequence[str], rule: StoppingRule, say: Callable[[str], None]
) -> Judgement:
    """A run of each of `kinds`. A slowed one's NEW is slower by twice the margin."""
    checks, conditions, seconds = list[Check](), list[Conditions](), list[float]()
    delays: Delays = ()
    for number, kind in enumerate(kinds, 1):
        if kind == SLOWED and not delays:
            say("sizing the slowdowns")
            delays = fit_delays(lambda tried: _times(subject.samples(tried)), subject.cases, 2 * rule.margin)
        with busy_gpu() if kind == BUSY else nullcontext():
            started = time.perf_counter()
            found, seen = subject.gate(delays if kind == SLOWED else (), rule)
            took = time.perf_counter() - started
        checks += [replace(check, kind=f"{kind} {number}") for check in found]
        conditions += seen
        seconds += [took] if kind == SELF else []
        verdicts = ", ".join(check.verdict for check in found)
        say(f"run {number} of {len(kinds)}, {kind}, {len(seen)} processes, {took:.0f} s: {verdicts}")
    notes = list(describe(conditions))
    if seconds:
        notes.append(
            f"On a quiet GPU, a run of {subject.cases} cases took {statistics.median(seconds):.0f} s, "
            f"and at most {max(seconds):.0f} s."
        )
    return Judgement("calibration", rule.margin, tuple(checks), tuple(notes), tuple(conditions))


def _times(processes: Sequence[Sequence[PairSamples]]) -> list[tuple[float, float]]:
    if failures := [each.failure for process in processes for each in process if each.failure]:
        raise CheckError(f"while the slowdowns were sized, {failures[0]}")
    return [
        (
            statistics.geometric_mean(statistics.median(each.base) for each in case),
            statistics.geometric_mean(statistics.median(each.new) for each in case),
        )
        for case in zip(*processes, strict=True)
    ]


@dataclass(frozen=True)
class Tally:
    verdicts: Counter[Verdict]
    slowdown: float | None  # the mean of those that were measured


def tally(judgement: Judgement) -> dict[tuple[str, str], Tally]:
    """By the kind of run, and by case. The case "all" sums the others."""
    groups: dict[tuple[str, str], list[Check]] = {}
    for kind in (SELF, BUSY, SLOWED):
        for check in (each for each in judgement.checks if each.kind.split()[0] == kind):
            for case in ("all", check.label):
                groups.setdefault((kind, case), []).append(check)
    found = {}
    for key, checks in groups.items():
        ratios = [check.estimate.ratio for check in checks if check.estimate]
        slowdown = statistics.geometric_mean(ratios) - 1 if ratios else None
        found[key] = Tally(Counter(check.verdict for check in checks), slowdown)
    return found


def missed_targets(judgement: Judgement) -> list[str]:
    totals = {kind: each.verdicts for (kind, case), each in tally(judgement).items() if case == "all"}
    quiet, busy, slowed = (totals.get(kind, Counter()) for kind in (SELF, BUSY, SLOWED))
    timed = {Verdict.PASS, Verdict.UNDECIDED, Verdict.REGRESSION}
    targets = {
        "no wrong result": set(quiet + busy + slowed) <= timed,
        "no false regression": not (quiet + busy)[Verdict.REGRESSION],
        f"at most {MOST_UNDECIDED:.0%} undecided on a quiet GPU": (
            quiet[Verdict.UNDECIDED] <= MOST_UNDECIDED * quiet.total()
        ),
        f"at least {LEAST_CAUGHT:.0%} of slowdowns caught": (
            slowed[Verdict.REGRESSION] >= LEAST_CAUGHT * slowed.total()
        ),
    }
    return [target for target, met in targets.items() if not met]
