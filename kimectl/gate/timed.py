"""The gate that times both sides on one GPU.

Its stopping rule: measure in fresh processes, look at fixed counts, and go on with what is still open.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from kimectl.base.errors import InputError
from kimectl.bench.report import CUBLASLT
from kimectl.gate.budgets import Budget, floor_for, refuse_idle
from kimectl.gate.matching import Pairing, match_plans
from kimectl.gate.static import check_budgets
from kimectl.gate.verdicts import ADDED, Check, Judgement, Verdict, decide, explain
from kimectl.measure.statistics import over_processes
from kimectl.plan.model import Plan

if TYPE_CHECKING:
    from kimectl.measure.sensors import Conditions

# Even, so that each placement of the sides is seen equally often. Where a side lands in a fast or a slow
# mode by chance, four processes would all agree on a false difference once in 256 cases; six, once in 4,096.
LOOKS = (6, 10, 16, 24, 40, 64)


class Question(Protocol):
    """A case, and which kinds of check it needs: time, floor, or none but to be verified."""

    @property
    def plan(self) -> str: ...
    @property
    def dims(self) -> Mapping[str, int]: ...
    @property
    def kinds(self) -> list[str]: ...
    @property
    def floor(self) -> float | None: ...


Asked = TypeVar("Asked", bound=Question)


@dataclass(frozen=True)
class Comparison(Pairing):
    """A case to measure. With no `base`, NEW is verified and held to its floor."""

    floor: float | None = None  # the least speed, as a multiple of cuBLASLt's

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, asked in (("time", self.base), ("floor", self.floor)) if asked is not None]


@dataclass(frozen=True)
class PairSamples:
    """Microseconds a call, for each block. There are none after a failure."""

    base: tuple[float, ...]
    new: tuple[float, ...]
    cublaslt: tuple[float, ...] = ()
    failure: str = ""


# One fresh process: the comparisons and a seed give a result for each, and the state of the GPU.
Measure = Callable[[Sequence[Comparison], int], tuple[Sequence[PairSamples], "Conditions"]]


@dataclass(frozen=True)
class StoppingRule:
    margin: float
    max_processes: int = 16

    def __post_init__(self) -> None:
        if self.max_processes not in LOOKS:
            choices = ", ".join(map(str, LOOKS))
            raise InputError(f"--max-processes is {self.max_processes}; choose from {choices}")

    @property
    def looks(self) -> tuple[int, ...]:
        return LOOKS[: LOOKS.index(self.max_processes) + 1]


def race(
    comparisons: Sequence[Asked],
    rule: StoppingRule,
    measure: Callable[[Sequence[Asked], int], tuple[Sequence[PairSamples], Conditions]],
) -> tuple[list[list[Check]], list[Conditions]]:
    """Each comparison's checks, and each process's conditions. All the looks at all checks share the risk."""
    intervals = len(rule.looks) * sum(len(comparison.kinds) for comparison in comparisons)
    histories: list[list[PairSamples]] = [[] for _ in comparisons]
    checks: list[list[Check]] = [[] for _ in comparisons]
    conditions: list[Conditions] = []
    remaining = list(range(len(comparisons)))
    while remaining and len(conditions) < rule.max_processes:
        results, seen = measure([comparisons[index] for index in remaining], len(conditions))
        conditions.append(seen)
        for index, result in zip(remaining, results, strict=True):
            comparison = comparisons[index]
            histories[index].append(result)
            if result.failure:
                checks[index] = [
                    Check(comparison.plan, comparison.dims, "case", Verdict.WRONG, result.failure)
                ]
            elif not comparison.kinds:
                checks[index] = [
                    Check(comparison.plan, comparison.dims, "case", Verdict.PASS, f"{ADDED}; verified")
                ]
            elif len(conditions) in rule.looks:
                closed = {check.kind: check for check in checks[index] if not _is_open(check)}
                checks[index] = [
                    closed.get(kind) or _look(comparison, kind, histories[index], rule, intervals)
                    for kind in comparison.kinds
                ]
        remaining = [index for index in remaining if not checks[index] or any(map(_is_open, checks[index]))]
    return checks, conditions


def _is_open(check: Check) -> bool:
    """Whether more processes could decide it."""
    return check.verdict is Verdict.UNDECIDED and check.estimate is not None


def _look(
    comparison: Question, kind: str, history: Sequence[PairSamples], rule: StoppingRule, intervals: int
) -> Check:
    new = tuple(result.new for result in history)
    if kind == "floor" and comparison.floor:
        side, rival, limit = CUBLASLT, tuple(result.cublaslt for result in history), 1 / comparison.floor
    else:
        side, rival, limit = "base", tuple(result.base for result in history), 1 + rule.margin
    samples = {"new": new, side: rival}
    for name, processes in samples.items():
        if not all(blocks and all(0 < block < float("inf") for block in blocks) for blocks in processes):
            return Check(
                comparison.plan, comparison.dims, kind, Verdict.UNDECIDED, f"{name} could not be timed"
            )
    estimate = over_processes(new, rival, limit, intervals)
    return Check(
        comparison.plan, comparison.dims, kind, decide(estimate), explain(estimate, kind), estimate, samples
    )


def judge_timed(
    base: Mapping[str, Plan],
    new: Mapping[str, Plan],
    budgets: Sequence[Budget],
    rule: StoppingRule,
    measure: Measure,
    must_match: bool = True,
) -> Judgement:
    matches, failed = match_plans(base, new, must_match)
    refuse_idle(budgets, [*matches, *failed])
    comparisons = [
        Comparison(match.plan, match.dims, match.base, match.new, floor_for(budgets, match.plan, match.dims))
        for match in matches
    ]
    timed, conditions = race(comparisons, rule, measure)
    checks = []
    for match, found in zip(matches, timed, strict=True):
        checks += found + check_budgets(match, budgets)
    notes = describe(conditions) if conditions else ()
    return Judgement("timed", rule.margin, (*checks, *failed), notes, tuple(conditions))


def describe(conditions: Sequence[Conditions]) -> tuple[str, ...]:
    """The state of the GPU over a run's processes, in sentences."""
    facts = [conditions[0].gpu, f"{len(conditions)} processes"]
    for name, clocks in (
        ("SM", [seen.sm_mhz for seen in conditions if seen.sm_mhz]),
        ("memory", [seen.memory_mhz for seen in conditions if seen.memory_mhz]),
    ):
        if clocks:
            facts.append(f"{name} clock {' to '.join(map(str, sorted({min(clocks), max(clocks)})))} MHz")
    notes = [", ".join(facts) + "."]
    if reasons := sorted({reason for seen in conditions for reason in seen.throttle_reasons}):
        notes.append(f"The clocks were held back by: {', '.join(reasons)}.")
    if others := max(seen.other_processes or 0 for seen in conditions):
        notes.append(f"Other processes used the GPU, up to {others} at once; that adds noise.")
    return tuple(notes)
