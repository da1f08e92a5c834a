"""Reports of groups as tables, for the terminal and for the manual. Nothing here needs a GPU."""

import re
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean

from kimectl.base.sizes import format_dims
from kimectl.base.text import Table, figure, filled_columns, markdown_lines, printable
from kimectl.bench.export import timed_cases
from kimectl.bench.figures.groups import GROUPS, Goal, Group, has_size
from kimectl.bench.report import Case, Report, Timing

Stress = Callable[[str], str]


def case_name(case: Case) -> str:
    """Its group names the spec where there is only one."""
    return printable(format_dims(case.dims) if case.dims else case.plan)


def _shown(value: float | None, stress: Stress) -> str:
    """A ratio, stressed if it is a loss."""
    return "" if value is None else stress(f"{value:.2f}") if round(value, 2) < 1 else f"{value:.2f}"


def _heading(peer: Timing) -> str:
    return f">{peer.side} ({peer.note}) µs" if peer.note else f">{peer.side} µs"


def _cells(case: Case, headings: Sequence[str], stress: Stress) -> dict[str, str]:
    ours, error = case.timings[0], case.quantization_error
    return {
        "case": case_name(case),
        ">µs": figure(ours.median),
        **dict.fromkeys(headings, ""),
        **{_heading(peer): figure(peer.median) for peer in case.timings[1:]},
        ">ratio": _shown(case.ratio, stress),
        ">apart µs": figure(ours.median_apart) if ours.median_apart else "",
        ">ratio apart": _shown(case.ratio_apart, stress),
        ">untuned µs": figure(case.untuned.median) if case.untuned else "",
        ">TFLOP/s": f"{case.tflops:.0f}",
        ">TB/s": f"{case.terabytes_per_second:.2f}",
        ">error": f"{ours.error:.0e}",
        ">quantisation error": "" if error is None else f"{error:.3f}",
    }


def case_table(report: Report, stress: Stress = str) -> Table:
    headings = sorted({_heading(peer) for case in report.cases for peer in case.timings[1:]})
    return filled_columns([_cells(case, headings, stress) for case in timed_cases(report)])


def summary_table(reports: Mapping[str, Report], stress: Stress = str) -> Table:
    rows = [
        _score(GROUPS[name], goal, report, stress)
        for name, report in reports.items()
        for goal in GROUPS[name].goals
    ]
    return [
        "group",
        ">cases",
        ">geometric mean",
        ">worst",
        ">mean apart",
        ">worst apart",
        "goal",
        "verdict",
    ], rows


def _score(group: Group, goal: Goal, report: Report, stress: Stress) -> list[str]:
    cases = [case for case in report.cases if has_size(case.dims, goal.sizes)]
    values = [value for case in cases if case.timings and (value := goal.figure(case)) is not None]
    mean, worst = (geometric_mean(values), min(values)) if values else (None, None)
    apart = [case.ratio_apart for case in cases if goal.is_ratio and case.ratio_apart]
    mean_apart, worst_apart = (
        (geometric_mean(apart), min(apart)) if len(apart) == len(values) > 0 else (None, None)
    )
    bounds = [
        (name, least, value)
        for name, least, value in (("mean", goal.mean, mean), ("worst", goal.worst, worst))
        if least
    ]
    if not values or len(values) < len(cases):
        verdict = stress("incomplete")
    elif any(value and value < least for _, least, value in bounds):
        verdict = stress("missed")
    else:
        verdict = "met" if bounds else ""
    return [
        f"{group.name}, {goal.label}" if goal.label else group.name,
        str(len(cases)) if len(values) == len(cases) else f"{len(values)} of {len(cases)}",
        *(
            _shown(value, stress if goal.is_ratio else str)
            for value in (mean, worst, mean_apart, worst_apart)
        ),
        ", ".join(f"{name} {least:.2f}" for name, least, _ in bounds),
        verdict,
    ]


def _bold(text: str) -> str:
    return f"**{text}**"


def markdown_blocks(reports: Mapping[str, Report]) -> dict[str, str]:
    """`summary`, and a block for each group, with every loss in bold."""
    blocks = {"summary": markdown_lines(*summary_table(reports, _bold))}
    for name, report in reports.items():
        remarks: dict[str, list[str]] = {}
        for case in report.cases:
            for remark in (*case.notes, *[f"{_bold('Failed')}: {case.failure}"] * bool(case.failure)):
                remarks.setdefault(printable(remark), []).append(case_name(case))
        listed = [f"- {', '.join(cases)}: {remark}" for remark, cases in remarks.items()]
        blocks[name] = markdown_lines(*case_table(report, _bold)) + [""] * bool(listed) + listed
    return {name: "\n".join(lines) for name, lines in blocks.items()}


def fill_page(page: str, blocks: Mapping[str, str]) -> tuple[str, list[str]]:
    """Puts each block between `<!-- figures: NAME -->` and `<!-- end -->`, and lists those with no place."""
    homeless = []
    for name, block in blocks.items():
        if place := re.search(rf"<!-- figures: {re.escape(name)} -->(.*?)<!-- end -->", page, re.DOTALL):
            page = f"{page[: place.start(1)]}\n\n{block}\n\n{page[place.end(1) :]}"
        else:
            homeless.append(name)
    return page, homeless
