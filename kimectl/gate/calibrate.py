"""The gate's own error rates on this GPU: plans against themselves, and against themselves made slower."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from kimectl.gate.matching import match_plans
from kimectl.gate.timed import Comparison, Measure, StoppingRule, describe, race
from kimectl.gate.verdicts import Judgement, Verdict
from kimectl.plan.model import Plan

PRODUCTS = Path(__file__).parent / "calibration"
SLOWER_SHARE = 0.2  # slowed comparisons for each self-comparison
MOST_UNDECIDED = 0.10
LEAST_CAUGHT = 0.95


def calibrate(plans: Mapping[str, Plan], count: int, rule: StoppingRule, measure: Measure) -> Judgement:
    """`count` self-comparisons, and some with NEW slower by twice the margin, all in the same processes."""
    cases = [
        Comparison(match.plan, match.dims, match.new, match.new) for match in match_plans(plans, plans)[0]
    ]
    slowed = [replace(case, extra_calls=2 * rule.margin) for case in cases]
    comparisons = [*islice(cycle(cases), count), *islice(cycle(slowed), math.ceil(count * SLOWER_SHARE))]
    # Each is judged as in one gate of these plans. Correcting for all the repeats would hide false alarms.
    found, conditions = race(comparisons, rule, measure, questions=len(cases))
    checks = [
        replace(check, kind=f"{'slowed' if comparison.extra_calls else 'self'} {number}")
        for number, (comparison, (check,)) in enumerate(zip(comparisons, found, strict=True), 1)
    ]
    return Judgement("calibration", rule.margin, tuple(checks), describe(conditions), tuple(conditions))


def tally(judgement: Judgement) -> dict[tuple[str, str], Counter[Verdict]]:
    """The verdicts by comparison, self or slowed, and by case. The case "all" sums the others."""
    counts: dict[tuple[str, str], Counter[Verdict]] = {}
    for check in judgement.checks:
        for case in ("all", check.label):
            counts.setdefault((check.kind.split()[0], case), Counter())[check.verdict] += 1
    return counts


def missed_targets(judgement: Judgement) -> list[str]:
    counts = tally(judgement)
    same, slowed = counts["self", "all"], counts["slowed", "all"]
    targets = {
        "no wrong result": not (same + slowed)[Verdict.WRONG],
        "no false regression": not same[Verdict.REGRESSION],
        f"at most {MOST_UNDECIDED:.0%} of self-comparisons undecided": (
            same[Verdict.UNDECIDED] / same.total() <= MOST_UNDECIDED
        ),
        f"at least {LEAST_CAUGHT:.0%} of slowdowns caught": (
            slowed[Verdict.REGRESSION] / slowed.total() >= LEAST_CAUGHT
        ),
    }
    return [target for target, met in targets.items() if not met]
