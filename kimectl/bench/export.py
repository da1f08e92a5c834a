"""A report as text: the table that the terminal and the page show, and CSV."""

import csv
import io
from collections.abc import Sequence
from statistics import geometric_mean, median

from kimectl.base.files import StrPath, write_file
from kimectl.base.sizes import format_dims
from kimectl.base.text import Table, figure, filled_columns, printable
from kimectl.bench.report import Case, Report, Timing, derived_fields
from kimectl.measure.statistics import median_interval

CSV_COLUMNS = (
    *("plan", "dims", "line", "side", "median_us", "low_us", "high_us", "latency_us", "joules", "error"),
    *("flops", "bytes", "tflops", "terabytes_per_second", "roofline_share", "ratio"),
    *("spill_bytes", "choices", "note", "failure", "gpu", "cache", "quantization_error"),
    *("apart_us", "ratio_apart"),
)


def peer_names(report: Report) -> list[str]:
    return list(dict.fromkeys(timing.side for case in report.cases for timing in case.timings[1:]))


def timed_cases(report: Report) -> list[Case]:
    return [case for case in report.cases if case.timings]


def table(report: Report) -> Table:
    """A row for each timed case."""
    return filled_columns([_cells(case, report) for case in timed_cases(report)])


def _cells(case: Case, report: Report) -> dict[str, str]:
    ours, peers = case.timings[0], {timing.side: timing for timing in case.timings[1:]}
    return {
        "case": case.label,
        ">µs": _time(ours),
        ">95% interval": "–".join(map(figure, median_interval(ours.samples))),
        ">latency µs": figure(median(ours.latency)) if ours.latency else "",
        ">mJ": "" if ours.joules is None else figure(ours.joules * 1e3),
        ">TFLOP/s": figure(case.tflops),
        ">TB/s": f"{case.terabytes_per_second:.2f}",
        ">roofline": f"{case.roofline_share(report.ceilings):.0%}",
        ">error": f"{ours.error:.1e}",
        ">quantisation error": "" if case.quantization_error is None else f"{case.quantization_error:.1e}",
        **{f">{name} µs": _time(peers[name]) if name in peers else "" for name in peer_names(report)},
        ">ratio": "uses cuBLASLt" if case.uses_library else _ratio(case.ratio),
        ">apart µs": _time_apart(ours),
        **{f">{name} apart µs": _time_apart(peers.get(name)) for name in peer_names(report)},
        ">ratio apart": _ratio(case.ratio_apart),
    }


def _time(timing: Timing) -> str:
    return f"({timing.note}) {figure(timing.median)}" if timing.note else figure(timing.median)


def _time_apart(timing: Timing | None) -> str:
    return figure(timing.median_apart) if timing and timing.median_apart else ""


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def ratios(cases: Sequence[Case], apart: bool = False) -> tuple[float, float, Case] | None:
    """The geometric mean of whole plans' ratios, the worst ratio, and its case."""
    found = ((case.ratio_apart if apart else case.ratio, case) for case in cases if not case.line)
    rated = [(ratio, case) for ratio, case in found if ratio is not None]
    if not rated:
        return None
    return geometric_mean(ratio for ratio, _ in rated), *min(rated, key=lambda entry: entry[0])


def write_csv(report: Report, path: StrPath) -> None:
    """One row for each side of each case, and one for each failure."""
    text = io.StringIO()
    writer = csv.DictWriter(text, CSV_COLUMNS)
    writer.writeheader()
    for case in report.cases:
        shared = {
            "plan": case.plan,
            "dims": format_dims(case.dims),
            "line": case.line,
            "failure": case.failure,
            "flops": case.flops,
            "bytes": case.bytes,
            "gpu": report.environment.gpu,
            "cache": report.method.cache,
        }
        rows = [_timing_fields(timing) for timing in case.timings] or [{}]
        rows[0].update(derived_fields(case, report.ceilings))
        rows[0].update(spill_bytes=case.spill_bytes, choices="; ".join(case.choices))
        rows[0].update(note="; ".join(case.notes), quantization_error=case.quantization_error)
        writer.writerows({name: _cell(value) for name, value in (shared | row).items()} for row in rows)
    write_file(path, text.getvalue())


def _timing_fields(timing: Timing) -> dict[str, object]:
    low, high = median_interval(timing.samples)
    return {
        "side": timing.side,
        "median_us": timing.median,
        "apart_us": timing.median_apart,
        "low_us": low,
        "high_us": high,
        "latency_us": median(timing.latency) if timing.latency else None,
        "joules": timing.joules,
        "error": timing.error,
        "note": timing.note,
    }


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
