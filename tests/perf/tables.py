"""Reports of groups as tables, for the terminal and for the manual. Nothing here needs a GPU."""

import re
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean

from kimectl.base.sizes import format_dims
from kimectl.base.text import Table, figure, filled_columns, markdown_lines, printable
from kimectl.bench.export import timed_cases
from kimectl.bench.report import Case, Report, Timing
from tests.perf.groups import GROUPS, has_size

Stress = Callable[[str], str]
Ratios = tuple[float | None, float | None]  # back to back, and apart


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
    rows = []
    for name, report in reports.items():
        group = GROUPS[name]
        for tokens in group.token_rows or ((),):
            label = f"{name}, {' and '.join(map(str, tokens))} tokens" if tokens else name
            cases = [case for case in report.cases if has_size(case.dims, tokens)]
            ratios = [(case.ratio, case.ratio_apart) for case in cases]
            rows.append([label, *_summarised(ratios, stress)])
        if group.held_out:
            speeds = [_untuned_speed(case) for case in report.cases]
            rows.append([f"{name}, untuned speed over tuned", *_summarised(speeds, str)])
    return ["group", ">cases", ">geometric mean", ">worst", ">mean apart", ">worst apart"], rows


def _untuned_speed(case: Case) -> Ratios:
    if not case.untuned:
        return None, None
    tuned_apart, untuned_apart = case.timings[0].median_apart, case.untuned.median_apart
    apart = tuned_apart / untuned_apart if tuned_apart and untuned_apart else None
    return case.timings[0].median / case.untuned.median, apart


def _summarised(cases: Sequence[Ratios], stress: Stress) -> list[str]:
    """The count, and the mean and the worst each way. Apart, they are shown only for the same cases."""
    together = [ratio for ratio, _ in cases if ratio]
    apart = [ratio for _, ratio in cases if ratio]
    cells = [str(len(cases)) if len(together) == len(cases) else f"{len(together)} of {len(cases)}"]
    for ratios in (together, apart):
        if ratios and len(ratios) == len(together):
            cells += [_shown(geometric_mean(ratios), stress), _shown(min(ratios), stress)]
        else:
            cells += ["", ""]
    return cells


def _bold(text: str) -> str:
    return f"**{text}**"


def markdown_blocks(reports: Mapping[str, Report]) -> dict[str, str]:
    """`summary`, and a block for each group, with every loss in bold."""
    blocks = {"summary": markdown_lines(*summary_table(reports, _bold))}
    for name, report in reports.items():
        remarks: dict[str, list[str]] = {}
        for case in report.cases:
            failures = [f"{_bold('Failed')}: {case.failure}"] if case.failure else []
            for remark in (*case.notes, *failures):
                remarks.setdefault(printable(remark), []).append(case_name(case))
        listed = [f"- {', '.join(cases)}: {remark}" for remark, cases in remarks.items()]
        blocks[name] = markdown_lines(*case_table(report, _bold))
        if listed:
            blocks[name] += ["", *listed]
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
