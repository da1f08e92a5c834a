"""The static gate over .cu, .ptx and cubin files. A case is one kernel, named as `norm.cu:rms_norm`."""

from collections.abc import Mapping, Sequence

from kimectl.gate.budgets import Budget, refuse_idle
from kimectl.gate.matching import no_match
from kimectl.gate.static import FLOORS_UNCHECKED, budget_check, changed_measures, no_architecture
from kimectl.gate.verdicts import ADDED, VANISHED, Check, Footprint, Judgement, Verdict
from kimectl.gate.worsening import kernel_faults
from kimectl.sass.files import KernelCode

Files = Mapping[str, Sequence[KernelCode]]

# A file does not say how its kernel is launched. `kimectl compile` assumes the same.
_DEFAULT_THREADS = 256
_OF_PLANS = ("launches", "arena_bytes", "scratch_bytes")


def cases_of(files: Files) -> dict[tuple[str, str], KernelCode]:
    """By name and architecture."""
    return {
        (f"{file}:{each.function.name}", each.arch): each
        for file, kernels in files.items()
        for each in kernels
    }


def judge_kernels(base: Files, new: Files, budgets: Sequence[Budget], must_match: bool = True) -> Judgement:
    before, after = cases_of(base), cases_of(new)
    checks = [_compare(*key, before.get(key), after.get(key)) for key in after | before]
    if must_match and not before.keys() & after.keys():
        old, fresh = ({arch for _, arch in side} for side in (before, after))
        if not old & fresh:
            raise no_architecture(old, fresh)
        raise no_match(
            [each for each in checks if each.verdict is Verdict.VANISHED], [name for name, _ in after]
        )
    refuse_idle(budgets, checks)
    limits = (budget_check(name, {}, arch, _footprint(each), budgets) for (name, arch), each in after.items())
    checks += [check for check in limits if check.verdict is not Verdict.PASS]
    notes = [FLOORS_UNCHECKED] if any(budget.floor for budget in budgets) else []
    if any(budget.limits.keys() & _OF_PLANS for budget in budgets):
        notes.append("A kernel file has no launches, arena or scratch, so those budgets were not checked.")
    return Judgement("static", None, tuple(checks), tuple(notes))


def _footprint(kernel: KernelCode) -> Footprint:
    function = kernel.function
    return Footprint(
        code=kernel.sha256,
        launches=1,
        registers=function.registers,
        spill_bytes=function.spill_bytes,
        stack_bytes=function.stack_bytes,
        shared_bytes=function.shared_bytes,
        arena_bytes=0,
        scratch_bytes=0,
    )


def _compare(name: str, arch: str, old: KernelCode | None, new: KernelCode | None) -> Check:
    footprints = {side: _footprint(each) for side, each in (("base", old), ("new", new)) if each}
    if not (old and new):
        verdict, reason = (Verdict.PASS, ADDED) if new else (Verdict.VANISHED, VANISHED)
        return Check(name, {}, f"static {arch}", verdict, reason, footprints=footprints)
    was, now = old.function, new.function
    threads = (was.max_threads or _DEFAULT_THREADS, now.max_threads or _DEFAULT_THREADS)
    faults = [f"it {fault}" for fault in kernel_faults(was, now, new.target, threads)]
    changes = [] if old.sha256 == new.sha256 else [f"code {old.sha256[:8]} → {new.sha256[:8]}"]
    if was.parameter_bytes != now.parameter_bytes:
        changes.append(f"parameters' bytes {list(was.parameter_bytes)} → {list(now.parameter_bytes)}")
    if was.max_threads != now.max_threads:
        changes.append(f"most threads {was.max_threads or 'any'} → {now.max_threads or 'any'}")
    summary = ", ".join([*changes, *changed_measures(**footprints)]) or "same code"
    verdict, reason = Verdict.REGRESSION if faults else Verdict.PASS, "; ".join([*faults, summary])
    return Check(name, {}, f"static {arch}", verdict, reason, footprints=footprints, changes=tuple(changes))
