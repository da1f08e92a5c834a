"""The gate that needs no GPU: what two plans ask of the machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kimectl.base.errors import InputError
from kimectl.gate.budgets import MEASURES, Budget, excesses, refuse_idle
from kimectl.gate.changes import BucketFacts, facts_of, list_changes, renamed_tensors
from kimectl.gate.matching import Pairing, match_plans
from kimectl.gate.verdicts import ADDED, VANISHED, Check, Footprint, Judgement, Verdict
from kimectl.plan.model import Kernel, Plan, Step

# A bucket's steps, each with its kernel.
Code = list[tuple[Step, Kernel]]

_CHANGES_SHOWN = 4


@dataclass(frozen=True)
class _Measured:
    footprint: Footprint
    code: Code
    behaviour: BucketFacts


def judge_static(base: Mapping[str, Plan], new: Mapping[str, Plan], budgets: Sequence[Budget]) -> Judgement:
    matches, failed = match_plans(base, new)
    refuse_idle(budgets, [*matches, *failed])
    checks = [check for match in matches for check in _compare(match, budgets)]
    if not any(len(check.footprints) == 2 for check in checks):
        ours, theirs = (
            ", ".join(sorted({program.arch for plan in side.values() for program in plan.programs}))
            for side in (base, new)
        )
        raise InputError(
            f"BASE and NEW have no architecture in common: BASE has {ours}, and NEW has {theirs}"
        )
    notes = ["Floors need a GPU, and were not checked."] if any(budget.floor for budget in budgets) else []
    return Judgement("static", None, (*checks, *failed), tuple(notes))


def check_budgets(match: Pairing, budgets: Sequence[Budget]) -> list[Check]:
    """NEW against the limits that cover it, for each of its architectures."""
    if not any(budget.limits and budget.covers(match.plan, match.dims) for budget in budgets):
        return []
    checks = []
    for arch, measured in _measure(match.new, match.dims, {}).items():
        footprint = measured.footprint
        faults = excesses(budgets, match.plan, match.dims, footprint)
        verdict, reason = Verdict.REGRESSION if faults else Verdict.PASS, "; ".join(faults)
        checks.append(
            Check(match.plan, match.dims, f"budget {arch}", verdict, reason, footprints={"new": footprint})
        )
    return checks


def _compare(match: Pairing, budgets: Sequence[Budget]) -> list[Check]:
    renamed = renamed_tensors(match.base, match.new) if match.base else {}
    before = _measure(match.base, match.dims, {}) if match.base else {}
    after = _measure(match.new, match.dims, renamed)
    checks = []
    for arch in before | after:
        footprints = {
            side: found[arch].footprint for side, found in (("base", before), ("new", after)) if arch in found
        }
        changes = list_changes(before[arch].behaviour, after[arch].behaviour) if len(footprints) == 2 else []
        if arch in after:
            faults = _new_spills(before[arch].code if arch in before else [], after[arch].code)
            faults += excesses(budgets, match.plan, match.dims, footprints["new"])
            verdict = Verdict.REGRESSION if faults else Verdict.PASS
            summary = _summary(changes, renamed, **footprints) if arch in before else ADDED
            reason = "; ".join([*faults, summary])
        else:
            verdict, reason = Verdict.VANISHED, VANISHED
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
    return checks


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
                shared_bytes=max((kernel.shared_bytes for kernel in used), default=0),
                arena_bytes=bucket.arena_bytes,
                scratch_bytes=bucket.scratch_bytes,
            )
            found[program.arch] = _Measured(footprint, code, behaviour)
    return found


def _new_spills(before: Code, after: Code) -> list[str]:
    """Line by line, so that a cure in one line does not hide a spill in another."""
    known = {kernel.sha256 for _, kernel in before}
    faults = []
    for step, kernel in after:
        was = max((old.spill_bytes for earlier, old in before if earlier.line == step.line), default=0)
        if kernel.spill_bytes > was and kernel.sha256 not in known:
            faults.append(f"line {step.line} spills {kernel.spill_bytes} bytes, up from {was}")
    return list(dict.fromkeys(faults))


def _summary(changes: Sequence[str], renamed: Mapping[str, str], base: Footprint, new: Footprint) -> str:
    shown = list(changes[:_CHANGES_SHOWN])
    if rest := changes[_CHANGES_SHOWN:]:
        shown.append(f"and {len(rest)} more")
    parts = [f"code {base.code[:8]} → {new.code[:8]} ({'; '.join(shown)})" if changes else "same code"]
    parts += [f"{old} is renamed {name}" for name, old in renamed.items()]
    values = [(measure, getattr(base, measure), getattr(new, measure)) for measure in MEASURES]
    return ", ".join([*parts, *(f"{measure} {was} → {now}" for measure, was, now in values if was != now)])
