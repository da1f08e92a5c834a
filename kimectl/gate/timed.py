"""The gate that times both sides on one GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kimectl.gate.budgets import Budget, floor_for, refuse_idle
from kimectl.gate.matching import match_plans
from kimectl.gate.sequential import Contest, Measure, Rule, race
from kimectl.gate.static import check_budgets
from kimectl.gate.verdicts import Judgement
from kimectl.plan.model import Plan

if TYPE_CHECKING:
    from kimectl.gate.duel import Conditions


def judge_timed(
    base: Mapping[str, Plan], new: Mapping[str, Plan], budgets: Sequence[Budget], rule: Rule, measure: Measure
) -> Judgement:
    matches, failed = match_plans(base, new)
    refuse_idle(budgets, [*matches, *failed])
    contests = [
        Contest(match.plan, match.dims, match.base, match.new, floor_for(budgets, match.plan, match.dims))
        for match in matches
    ]
    timed, conditions = race(contests, rule, measure)
    checks = []
    for match, found in zip(matches, timed, strict=True):
        checks += found + check_budgets(match, budgets)
    return Judgement("timed", rule.margin, (*checks, *failed), describe(conditions), tuple(conditions))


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
