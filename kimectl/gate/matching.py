"""Pairing BASE's cases with NEW's. A case is a plan at one bucket's dims."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape, resolve
from kimectl.base.tensors import Tensor, Weight
from kimectl.bench.report import case_label
from kimectl.gate.verdicts import VANISHED, Check, Verdict
from kimectl.plan.model import Plan

Key = tuple[str, frozenset[tuple[str, int]]]


@dataclass(frozen=True)
class Pairing:
    """A case of NEW, and BASE's plan if that has the case too."""

    plan: str
    dims: Mapping[str, int]
    base: Plan | None
    new: Plan


def case_key(plan: str, dims: Mapping[str, int]) -> Key:
    return plan, frozenset(dims.items())


def match_plans(
    base: Mapping[str, Plan], new: Mapping[str, Plan], must_match: bool = True
) -> tuple[list[Pairing], list[Check]]:
    """The cases to judge, and the failed checks of those that vanished or changed their meaning."""
    before, after = _cases(base), _cases(new)
    matches, failed = [], []
    for key, dims in (after | before).items():
        name = key[0]
        if key not in after:
            failed.append(Check(name, dims, "case", Verdict.VANISHED, VANISHED))
        elif key in before and (difference := _difference(base[name], new[name], dims)):
            failed.append(Check(name, dims, "case", Verdict.INCOMPARABLE, difference))
        else:
            matches.append(Pairing(name, dims, base[name] if key in before else None, new[name]))
    if must_match and not any(match.base for match in matches):
        raise no_match(failed, [case_label(match.plan, match.dims) for match in matches])
    return matches, failed


def no_match(failed: Sequence[Check], added: Sequence[str]) -> InputError:
    for check in failed:
        if check.verdict is Verdict.INCOMPARABLE:
            return InputError(f"no case of BASE is comparable with NEW; in {check.label}, {check.reason}")
    ours, theirs = _some([check.label for check in failed]), _some(added)
    return InputError(f"BASE and NEW have no case in common: BASE has {ours}, and NEW has {theirs}")


def _some(labels: Sequence[str]) -> str:
    return (", ".join(labels[:6]) or "none") + (", ..." if labels[6:] else "")


def _cases(plans: Mapping[str, Plan]) -> dict[Key, Mapping[str, int]]:
    return {
        case_key(name, bucket.dims): bucket.dims
        for name, plan in plans.items()
        for program in plan.programs
        for bucket in program.buckets
    }


def _difference(base: Plan, new: Plan, dims: Mapping[str, int]) -> str:
    """How the two plans' tensors differ, if they do. Names and order do not bear on speed."""
    for role in ("inputs", "outputs", "weights"):
        before, after = _forms(getattr(base, role), dims), _forms(getattr(new, role), dims)
        if sorted(before.values()) != sorted(after.values()):
            return f"the {role} differ: BASE has {_only(before, after)}, and NEW has {_only(after, before)}"
    return ""


def _forms(tensors: Iterable[Tensor | Weight], dims: Mapping[str, int]) -> dict[str, str]:
    return {tensor.name: f"{tensor.dtype}{format_shape(resolve(tensor.shape, dims))}" for tensor in tensors}


def _only(these: Mapping[str, str], those: Mapping[str, str]) -> str:
    return _some([f"{name}: {form}" for name, form in these.items() if those.get(name) != form])
