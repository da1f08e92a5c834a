"""The gate that needs no GPU: what two plans ask of the machine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kimectl.base.errors import InputError
from kimectl.gate.budgets import MEASURES, Budget, excesses, refuse_idle
from kimectl.gate.changes import BucketFacts, facts_of, list_changes, renamed_tensors
from kimectl.gate.matching import Pairing, match_plans
from kimectl.gate.verdicts import ADDED, VANISHED, Check, Footprint, Judgement, Verdict, some
from kimectl.gate.worsening import Code, grown_totals, line_faults, lost_tuning
from kimectl.plan.model import Plan

FLOORS_UNCHECKED = "Floors need a GPU, and were not checked."


@dataclass(frozen=True)
class _Measured:
    footprint: Footprint
    code: Code
    behaviour: BucketFacts


def judge_static(
    base: Mapping[str, Plan], new: Mapping[str, Plan], budgets: Sequence[Budget], must_match: bool = True
) -> Judgement:
    matches, failed = match_plans(base, new, must_match)
    refuse_idle(budgets, [*matches, *failed])
    checks = [check for match in matches for check in _compare(match, budgets)]
    if must_match and not any(len(check.footprints) == 2 for check in checks):
        raise no_architecture(
            *({program.arch for plan in side.values() for program in plan.programs} for side in (base, new))
        )
    notes = [FLOORS_UNCHECKED] if any(budget.floor for budget in budgets) else []
    return Judgement("static", None, (*checks, *failed), tuple(notes))


def no_architecture(base: Collection[str], new: Collection[str]) -> InputError:
    ours, theirs = (", ".join(sorted(side)) for side in (base, new))
    return InputError(f"BASE and NEW have no architecture in common: BASE has {ours}, and NEW has {theirs}")


def check_budgets(match: Pairing, budgets: Sequence[Budget]) -> list[Check]:
    """NEW against the limits that cover it, for each of its architectures."""
    if not any(budget.limits and budget.covers(match.plan, match.dims) for budget in budgets):
        return []
    return [
        budget_check(match.plan, match.dims, arch, measured.footprint, budgets)
        for arch, measured in _measure(match.new, match.dims, {}).items()
    ]


def budget_check(
    plan: str, dims: Mapping[str, int], arch: str, used: Footprint, budgets: Sequence[Budget]
) -> Check:
    faults = excesses(budgets, plan, dims, used)
    verdict = Verdict.REGRESSION if faults else Verdict.PASS
    return Check(plan, dims, f"budget {arch}", verdict, "; ".join(faults), footprints={"new": used})


def _compare(match: Pairing, budgets: Sequence[Budget]) -> list[Check]:
    renamed = renamed_tensors(match.base, match.new) if match.base else {}
    before = _measure(match.base, match.dims, {}) if match.base else {}
    after = _measure(match.new, match.dims, renamed)
    checks = []
    for arch in before | after:
        old, new, changes = before.get(arch), after.get(arch), list[str]()
        footprints = {side: each.footprint for side, each in (("base", old), ("new", new)) if each}
        if old and new:
            changes = list_changes(old.behaviour, new.behaviour)
            faults = grown_totals(**footprints) + lost_tuning(old.code, new.code)
            if by_line := line_faults(old.code, new.code, arch, match.dims):
                faults.append(some(by_line))
            verdict = Verdict.REGRESSION if faults else Verdict.PASS
            reason = "; ".join([*faults, _summary(changes, renamed, **footprints)])
        else:
            verdict, reason = (Verdict.PASS, ADDED) if new else (Verdict.VANISHED, VANISHED)
        checks.append(
            Check(
                match.plan,
                match.dims,
                f"static {arch}",
                verdict,
                reason,
                footprints=footprints,
                changes=tuple(changes),
            )
        )
    limits = (
        budget_check(match.plan, match.dims, arch, each.footprint, budgets) for arch, each in after.items()
    )
    return checks + [check for check in limits if check.verdict is not Verdict.PASS]


def _measure(plan: Plan, dims: Mapping[str, int], renamed: Mapping[str, str]) -> dict[str, _Measured]:
    """The bucket of these dims in each of the plan's architectures."""
    found = {}
    for program in plan.programs:
        kernels = {kernel.name: kernel for kernel in program.kernels}
        for bucket in (bucket for bucket in program.buckets if bucket.dims == dims):
            code = [(step, kernels[step.launch.kernel]) for step in bucket.steps]
            used = {kernel.name: kernel for _, kernel in code}.values()
            behaviour = facts_of(plan, program, bucket, renamed)
            footprint = Footprint(
                code=behaviour.sha256,
                launches=len(code),
                registers=max((kernel.registers for kernel in used), default=0),
                spill_bytes=sum(kernel.spill_bytes for kernel in used),
                stack_bytes=max((kernel.stack_bytes for kernel in used), default=0),
                shared_bytes=max((kernel.shared_bytes for kernel in used), default=0),
                arena_bytes=bucket.arena_bytes,
                scratch_bytes=bucket.scratch_bytes,
            )
            found[program.arch] = _Measured(footprint, code, behaviour)
    return found


def changed_measures(base: Footprint, new: Footprint) -> list[str]:
    values = ((measure, getattr(base, measure), getattr(new, measure)) for measure in MEASURES)
    return [f"{measure} {was} → {now}" for measure, was, now in values if was != now]


def _summary(changes: Sequence[str], renamed: Mapping[str, str], base: Footprint, new: Footprint) -> str:
    parts = [f"code {base.code[:8]} → {new.code[:8]} ({some(changes)})" if changes else "same code"]
    parts += [f"{old} is renamed {name}" for name, old in renamed.items()]
    return ", ".join([*parts, *changed_measures(base, new)])
