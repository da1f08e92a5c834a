"""Every case's ratio in one picture, a row for each group."""

from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean

from kimectl.bench.page import Axis, render
from kimectl.bench.report import Report
from tests.perf.groups import GROUPS

_TEMPLATE = Path(__file__).with_name("ratios.svg.jinja")
_WIDTH, _LEFT, _RIGHT = 880, 290, 800
_TICKS = (0.01, 0.03, 0.1, 0.25, 0.5, 0.7, 1, 1.2, 1.5, 2, 3, 4, 6, 10, 30, 100)


def _ratios(report: Report) -> tuple[list[float], list[float]]:
    """Back to back, and apart."""
    cases = report.cases
    return [case.ratio for case in cases if case.ratio], [
        case.ratio_apart for case in cases if case.ratio_apart
    ]


def ratio_plot(reports: Mapping[str, Report]) -> str:
    rows = [
        (GROUPS[name].title, [(values, geometric_mean(values)) for values in ways if values])
        for name, report in reports.items()
        if (ways := _ratios(report))[0]
    ]
    every = [0.9, 1.1, *(value for _, ways in rows for values, _ in ways for value in values)]
    low, high = min(every) / 1.05, max(every) * 1.05
    axis = Axis(low, high, _LEFT, _RIGHT, [tick for tick in _TICKS if low <= tick <= high])
    gpus = ", ".join(dict.fromkeys(report.environment.gpu for report in reports.values()))
    return render(_TEMPLATE, axis=axis, rows=rows, gpus=gpus, width=_WIDTH)
