"""The stopping rule: measure in fresh processes, look at fixed counts, and go on with what is still open."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kimectl.base.errors import InputError
from kimectl.bench.report import CUBLASLT
from kimectl.gate.statistics import decide, explain, over_processes
from kimectl.gate.verdicts import ADDED, Check, Verdict
from kimectl.plan.model import Plan

if TYPE_CHECKING:
    from kimectl.gate.duel import Conditions, PairSamples

# Even, so that each placement of the sides is seen equally often. Where a side lands in a fast or a slow
# mode by chance, four processes would all agree on a false difference once in 256 cases; six, once in 4,096.
LOOKS = (6, 10, 16, 24, 40, 64)


@dataclass(frozen=True)
class Contest:
    """A case to measure. With no `base`, NEW is verified and held to its floor."""

    plan: str
    dims: Mapping[str, int]
    base: Plan | None
    new: Plan
    floor: float | None = None  # the least speed, as a multiple of cuBLASLt's
    extra_calls: float = 0.0  # the share of extra work that NEW is made to do

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, asked in (("time", self.base), ("floor", self.floor)) if asked is not None]


# One fresh process: the contests and a seed give a result for each, and the state of the GPU.
Measure = Callable[[Sequence[Contest], int], tuple[Sequence["PairSamples"], "Conditions"]]


@dataclass(frozen=True)
class Rule:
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
    contests: Sequence[Contest], rule: Rule, measure: Measure, questions: int | None = None
) -> tuple[list[list[Check]], list[Conditions]]:
    """Each contest's checks, and each process's conditions.

    The risk is shared among the looks and the `questions`, which by default are all that the contests ask.
    """
    intervals = len(rule.looks) * (questions or sum(len(contest.kinds) for contest in contests))
    histories: list[list[PairSamples]] = [[] for _ in contests]
    checks: list[list[Check]] = [[] for _ in contests]
    conditions: list[Conditions] = []
    remaining = list(range(len(contests)))
    while remaining and len(conditions) < rule.max_processes:
        results, seen = measure([contests[index] for index in remaining], len(conditions))
        conditions.append(seen)
        for index, result in zip(remaining, results, strict=True):
            contest = contests[index]
            histories[index].append(result)
            if result.failure:
                checks[index] = [Check(contest.plan, contest.dims, "case", Verdict.WRONG, result.failure)]
            elif not contest.kinds:
                checks[index] = [
                    Check(contest.plan, contest.dims, "case", Verdict.PASS, f"{ADDED}; verified")
                ]
            elif len(conditions) in rule.looks:
                closed = {check.kind: check for check in checks[index] if not _is_open(check)}
                checks[index] = [
                    closed.get(kind) or _look(contest, kind, histories[index], rule, intervals)
                    for kind in contest.kinds
                ]
        remaining = [index for index in remaining if not checks[index] or any(map(_is_open, checks[index]))]
    return checks, conditions


def _is_open(check: Check) -> bool:
    """Whether more processes could decide it."""
    return check.verdict is Verdict.UNDECIDED and check.estimate is not None


def _look(contest: Contest, kind: str, history: Sequence[PairSamples], rule: Rule, intervals: int) -> Check:
    new = tuple(result.new for result in history)
    if kind == "floor" and contest.floor:
        side, rival, limit = CUBLASLT, tuple(result.cublaslt for result in history), 1 / contest.floor
    else:
        side, rival, limit = "base", tuple(result.base for result in history), 1 + rule.margin
    samples = {"new": new, side: rival}
    for name, processes in samples.items():
        if not all(blocks and all(0 < block < float("inf") for block in blocks) for blocks in processes):
            return Check(contest.plan, contest.dims, kind, Verdict.UNDECIDED, f"{name} could not be timed")
    estimate = over_processes(new, rival, limit, intervals)
    return Check(
        contest.plan, contest.dims, kind, decide(estimate), explain(estimate, kind), estimate, samples
    )
