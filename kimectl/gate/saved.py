"""The gate over two saved bench reports."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from kimectl.base.errors import InputError
from kimectl.bench.report import CUBLASLT, Case, Report, Timing
from kimectl.gate.budgets import Budget, floor_for, refuse_idle
from kimectl.gate.matching import Key, case_key, no_match
from kimectl.gate.verdicts import ADDED, VANISHED, Check, Judgement, Verdict, decide, explain
from kimectl.measure.statistics import over_rounds

SAME_CODE = "same code, so any difference in time is the machine's"


def judge_reports(
    base: Report, new: Report, budgets: Sequence[Budget], margin: float, noise: float, must_match: bool = True
) -> Judgement:
    _refuse_unlike(base, new)
    before, after = _whole_plans(base, "BASE"), _whole_plans(new, "NEW")
    refuse_idle(budgets, [*before.values(), *after.values()])
    floors = {
        key: floor for key, case in after.items() if (floor := floor_for(budgets, case.plan, case.dims))
    }
    shared = {key for key in before.keys() & after.keys() if before[key].flops == after[key].flops}
    failures = {case_key(case.plan, case.dims): case for case in reversed(new.cases) if case.failure}

    def compare(case: Case, kind: str, side: str, rival: Timing | None, limit: float) -> Check:
        ours = case.timings[0].samples
        if rival is None or min(len(ours), len(rival.samples)) < 2:
            reason = "there are too few rounds" if rival else f"the reports hold no time for {side}"
            return Check(case.plan, case.dims, kind, Verdict.UNDECIDED, reason)
        estimate = over_rounds(ours, rival.samples, limit, len(shared) + len(floors), noise)
        samples = {"new": (ours,), side: (rival.samples,)}
        return Check(case.plan, case.dims, kind, decide(estimate), explain(estimate, kind), estimate, samples)

    same_library = base.environment.versions.get(CUBLASLT) == new.environment.versions.get(CUBLASLT)
    checks = []
    for key, case in (before | failures | after).items():
        if wrong := failures.get(key):
            reason = f"line {wrong.line}: {wrong.failure}" if wrong.line else wrong.failure
            checks.append(Check(case.plan, case.dims, "case", Verdict.WRONG, reason))
            continue
        if key in shared:
            timed = compare(case, "time", "base", next(iter(before[key].timings), None), 1 + margin)
            # cuBLASLt's code is in no plan.
            is_same = case.code and case.code == before[key].code and (same_library or not case.uses_library)
            checks.append(replace(timed, verdict=Verdict.PASS, reason=SAME_CODE) if is_same else timed)
        elif key not in after:
            checks.append(Check(case.plan, case.dims, "case", Verdict.VANISHED, VANISHED))
        elif key in before:
            reason = f"the work differs: BASE does {before[key].flops} FLOPs, and NEW does {case.flops}"
            checks.append(Check(case.plan, case.dims, "case", Verdict.INCOMPARABLE, reason))
        else:
            checks.append(Check(case.plan, case.dims, "case", Verdict.PASS, ADDED))
        if key in floors:
            peer = next((each for each in case.timings if each.side.lower() == CUBLASLT.lower()), None)
            checks.append(compare(case, "floor", CUBLASLT, peer, 1 / floors[key]))
    if must_match and not shared and not failures:
        failed = [check for check in checks if check.verdict in (Verdict.VANISHED, Verdict.INCOMPARABLE)]
        raise no_match(failed, [case.label for case in after.values()])
    return Judgement("reports", margin, tuple(checks), _notes(base, new, budgets, noise))


def _refuse_unlike(base: Report, new: Report) -> None:
    before, after = (
        {name: getattr(side.environment, name) for name in ("gpu", "arch", "multiprocessors")}
        | asdict(side.method)
        for side in (base, new)
    )
    differences = [
        f"{name} is {was} in BASE and {after[name]} in NEW"
        for name, was in before.items()
        if was != after[name]
    ]
    if differences:
        raise InputError(f"reports from different GPUs or methods do not compare: {'; '.join(differences)}")


def _whole_plans(report: Report, side: str) -> dict[Key, Case]:
    cases: dict[Key, Case] = {}
    for case in (case for case in report.cases if not case.line):
        if (key := case_key(case.plan, case.dims)) in cases:
            raise InputError(f"{side} holds {case.label} twice; give its plans different names")
        cases[key] = case
    return cases


def _notes(base: Report, new: Report, budgets: Sequence[Budget], noise: float) -> tuple[str, ...]:
    notes = [
        f"{new.environment.gpu}. Each report is one process, so the intervals assume {noise:.1%} of noise "
        "between processes. Gating the plans themselves measures it."
    ]
    notes += [
        f"The version of {name} changed from {was} to {now}."
        for name, was in base.environment.versions.items()
        if (now := new.environment.versions.get(name, was)) != was
    ]
    if any(budget.limits for budget in budgets):
        notes.append("Budgets other than floors need plans, and were not checked.")
    return tuple(notes)
