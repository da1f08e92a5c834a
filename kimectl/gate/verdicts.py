"""What the gate found, as the data that its outputs read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from kimectl.bench.report import case_label
from kimectl.measure.statistics import Estimate

if TYPE_CHECKING:
    from kimectl.measure.sensors import Conditions


class Verdict(StrEnum):
    """From the worst to the best."""

    BROKEN = "broken"
    WRONG = "wrong"
    CHANGED = "changed"
    REGRESSION = "regression"
    VANISHED = "vanished"
    INCOMPARABLE = "incomparable"
    UNLOCKED = "unlocked"
    UNDECIDED = "undecided"
    WAIVED = "waived"
    PASS = "pass"

    @property
    def exit_status(self) -> int:
        return {Verdict.PASS: 0, Verdict.WAIVED: 0, Verdict.BROKEN: 2, Verdict.UNDECIDED: 3}.get(self, 1)


@dataclass(frozen=True)
class Footprint:
    """What a bucket asks of a GPU, read from its plan."""

    code: str  # a hash of all that its launches do
    launches: int
    registers: int  # the most that a kernel uses
    spill_bytes: int
    stack_bytes: int  # the most that a kernel uses
    shared_bytes: int  # the most that a kernel uses
    arena_bytes: int
    scratch_bytes: int


@dataclass(frozen=True)
class Check:
    """One question about one case, and its answer."""

    plan: str
    dims: Mapping[str, int]
    kind: str  # load, case, outputs, lock, time, floor, or static or budget with an architecture
    verdict: Verdict
    reason: str = ""
    estimate: Estimate | None = None
    # By side, then by process: microseconds a call in each block.
    samples: Mapping[str, tuple[tuple[float, ...], ...]] = field(default_factory=dict)
    footprints: Mapping[str, Footprint] = field(default_factory=dict)  # by side
    changes: tuple[str, ...] = ()  # each difference between what the sides do
    change: str = ""  # what a waiver must name, where one could accept the verdict

    @property
    def label(self) -> str:
        return case_label(self.plan, self.dims)


@dataclass(frozen=True)
class Judgement:
    mode: str  # timed, static, reports or calibration
    margin: float | None
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()
    conditions: tuple[Conditions, ...] = ()  # one for each process

    @property
    def counts(self) -> dict[Verdict, int]:
        """How many checks had each verdict, the worst first."""
        found = Counter(check.verdict for check in self.checks)
        return {verdict: found[verdict] for verdict in Verdict if found[verdict]}

    @property
    def verdict(self) -> Verdict:
        worst = next(iter(self.counts), Verdict.UNDECIDED)
        return Verdict.PASS if worst is Verdict.WAIVED else worst

    def to_json(self) -> str:
        from kimectl.gate.outputs import as_json

        return as_json(self)

    def to_junit(self) -> str:
        from kimectl.gate.outputs import as_junit

        return as_junit(self)

    def to_markdown(self) -> str:
        from kimectl.gate.outputs import as_markdown

        return as_markdown(self)


VANISHED = "BASE has this case and NEW does not"
ADDED = "only NEW has this case"
_SHOWN = 4


def some(parts: Sequence[str], separator: str = "; ") -> str:
    """The first few, and the number of the rest."""
    rest = [f"and {len(parts) - _SHOWN} more"] if len(parts) > _SHOWN else []
    return separator.join([*parts[:_SHOWN], *rest])


def decide(estimate: Estimate) -> Verdict:
    if estimate.high < estimate.limit:
        return Verdict.PASS
    return Verdict.REGRESSION if estimate.low > estimate.limit else Verdict.UNDECIDED


def explain(estimate: Estimate, kind: str) -> str:
    """The reason for `decide`'s verdict on a check of time or of a floor."""
    verdict = decide(estimate)
    if kind == "floor":
        return (
            f"{1 / estimate.ratio:.3f} times cuBLASLt's speed ({1 / estimate.high:.3f} to "
            f"{1 / estimate.low:.3f}); the floor is {1 / estimate.limit:.3g}"
        )
    if verdict is Verdict.PASS:
        return ""
    if verdict is Verdict.REGRESSION:
        return f"at least {estimate.low - 1:.1%} slower"
    # With an interval this wide, two equal sides would not have passed either.
    noisy = estimate.high / estimate.ratio >= estimate.limit
    cause = "the noise is larger than the margin" if noisy else "the change is too near the margin"
    return f"{cause}; the smallest slowdown that this run could have seen is {estimate.detectable - 1:.1%}"
