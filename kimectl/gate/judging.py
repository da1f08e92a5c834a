"""One whole gate: from the paths BASE and NEW to a judgement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.bench.report import Report, read_report
from kimectl.gate.budgets import Budget, read_budgets
from kimectl.gate.kernels import cases_of, judge_kernels
from kimectl.gate.matching import match_plans
from kimectl.gate.saved import judge_reports
from kimectl.gate.sides import Content, Kind, Side, Sides, content_kind, load_kernels, load_plan, load_sides
from kimectl.gate.static import judge_static
from kimectl.gate.timed import Measure, StoppingRule, judge_timed
from kimectl.gate.verdicts import Judgement
from kimectl.gate.waivers import apply_waivers, read_waivers
from kimectl.nvrtc.model import Options
from kimectl.plan.model import Plan

# For a plan's name, what tells both its versions from any others.
SidesOf = Callable[[str], object]


@dataclass(frozen=True)
class Request:
    rule: StoppingRule
    measure: Measure | None  # the static gate has none
    noise: float
    budgets: Path | None
    waivers: Path | None
    arch: str | None
    use_lock: bool
    locked: bool
    # A change may leave no case in common. Between two paths that were typed, a mistake is more likely.
    must_match: bool
    measured: Callable[[int, int], None] = lambda processes, cases: (
        None
    )  # after each pair of Python processes


def judge(base: Side, new: Side, request: Request) -> Judgement:
    budgets = read_budgets(request.budgets) if request.budgets else ()
    waivers = read_waivers(request.waivers) if request.waivers else ()
    skipped = [path for path in (request.budgets, request.waivers) if path]
    kind = content_kind(base, new, skipped)
    if request.locked and kind is not Kind.PLAN:
        raise InputError(f"--locked is for plans and specs; a {kind} has no lock")
    if new.options != Options() and kind is not Kind.KERNELS:
        raise InputError("-D, -I, --instance, --std and --flag are for .cu and .ptx files")
    judges = {
        Kind.PLAN: _judge_plans,
        Kind.KERNELS: _judge_kernels,
        Kind.REPORT: _judge_reports,
        Kind.CASES: _judge_cases,
    }
    judgement, sides_of = judges[kind](base, new, request, budgets, skipped)
    return apply_waivers(judgement, waivers, sides_of)


def _judge_reports(
    base: Side, new: Side, request: Request, budgets: Sequence[Budget], skipped: Sequence[Path]
) -> tuple[Judgement, SidesOf]:
    if not request.measure:
        raise InputError("--static compares plans, specs or kernels; a bench report holds no code")
    after = read_report(new.path)
    before = replace(after, cases=()) if base.is_absent else read_report(base.path)

    def versions(report: Report, plan: str) -> object:
        cases = (case for case in report.cases if case.plan == plan and not case.line)
        return [(dict(case.dims), case.code or [each.samples for each in case.timings]) for case in cases]

    judgement = judge_reports(before, after, budgets, request.rule.margin, request.noise, request.must_match)
    return judgement, lambda plan: [versions(report, plan) for report in (before, after)]


def _judge_cases(
    base: Side, new: Side, request: Request, budgets: Sequence[Budget], skipped: Sequence[Path]
) -> tuple[Judgement, SidesOf]:
    from kimectl.gate.callables import CaseSides, judge_cases

    if not request.measure:
        raise InputError("--static compares plans, specs or kernels; a Python file's cases need a GPU")
    if budgets or request.arch:
        raise InputError("--budgets and --arch are for plans, specs and kernels, and not for a Python file")
    with CaseSides(base, new, request.measured) as sides:
        judgement = judge_cases(sides, request.rule, sides.time, request.must_match)
    return judgement, sides.versions


def _judge_kernels(
    base: Side, new: Side, request: Request, budgets: Sequence[Budget], skipped: Sequence[Path]
) -> tuple[Judgement, SidesOf]:
    if request.measure:
        raise InputError(
            "a kernel file does not say how to launch it, so it cannot be timed; add --static, "
            "or declare the kernel in a spec"
        )
    sides = load_sides(
        base, new, Kind.KERNELS, skipped, lambda side, path: load_kernels(side, path, request.arch)
    )
    before, after = cases_of(sides.base), cases_of(sides.new)
    budgets = _applicable(budgets, sides, [(name, {}) for name, _ in after])
    judgement = judge_kernels(sides.base, sides.new, budgets, request.must_match and sides.are_whole)

    def sides_of(name: str) -> object:
        return [
            [
                (arch, each.sha256, each.function.shared_bytes, each.function.max_threads)
                for (case, arch), each in side.items()
                if name in (case, case.partition(":")[0])
            ]
            for side in (before, after)
        ]

    return _with_failures(judgement, sides), sides_of


def _judge_plans(
    base: Side, new: Side, request: Request, budgets: Sequence[Budget], skipped: Sequence[Path]
) -> tuple[Judgement, SidesOf]:
    from kimectl.gate.results import compare_results

    sides = load_sides(
        base,
        new,
        Kind.PLAN,
        skipped,
        lambda side, path: load_plan(path, request.arch, request.use_lock, side.warn),
    )
    must_match = request.must_match and sides.are_whole
    matches = match_plans(sides.base, sides.new, must_match)[0]
    budgets = _applicable(budgets, sides, [(each.plan, each.dims) for each in matches])
    if request.measure:
        judgement = judge_timed(sides.base, sides.new, budgets, request.rule, request.measure, must_match)
    else:
        judgement = judge_static(sides.base, sides.new, budgets, must_match)
    checks = compare_results(matches)
    if request.locked:
        from kimectl.gate.locks import check_lock

        checks += [check_lock(name, plan, sides.paths[name]) for name, plan in sides.new.items()]
    judgement = _with_failures(replace(judgement, checks=(*judgement.checks, *checks)), sides)
    return judgement, lambda name: [_version(side.get(name)) for side in (sides.base, sides.new)]


def _version(plan: Plan | None) -> object:
    return plan and (plan.key, [weight.source for weight in plan.weights])


def _applicable(
    budgets: Sequence[Budget], sides: Sides[Content], cases: Sequence[tuple[str, Mapping[str, int]]]
) -> Sequence[Budget]:
    """A budget that covers no case is an error, unless it may be for a file that could not be loaded."""
    if all(check.plan in sides.new for check in sides.failures):
        return budgets
    return [budget for budget in budgets if any(budget.covers(*case) for case in cases)]


def _with_failures(judgement: Judgement, sides: Sides[Content]) -> Judgement:
    return replace(
        judgement, checks=(*judgement.checks, *sides.failures), notes=(*judgement.notes, *sides.notes)
    )
