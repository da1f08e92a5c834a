"""Bench reports and profiles on the terminal, in tables narrow enough that no number folds."""

from kimectl.base.text import figure, printable
from kimectl.bench.export import ratios, table
from kimectl.bench.report import Report
from kimectl.cli.console import console, format_bytes, print_table
from kimectl.profile.breakdown import CaseProfile, LaunchProfile, Profile, by_layers
from kimectl.profile.counters import METRICS


def print_report(report: Report) -> None:
    columns, rows = table(report)
    if rows:
        method, ceilings = report.method, report.ceilings
        title = (
            f"{report.environment.gpu}, {method.cache} cache, median of {method.rounds} rounds; "
            f"ceilings {figure(ceilings.tflops)} TFLOP/s and {ceilings.terabytes_per_second:.2f} TB/s"
        )
        for number, part in enumerate(_parts(columns, rows, console().width)):
            shown = [[row[index] for index in part] for row in rows]
            print_table("continued" if number else title, [columns[index] for index in part], shown)
    print_remarks(report)
    for apart, timed in ((False, "back to back"), (True, "apart")):
        if summary := ratios(report.cases, apart):
            mean, worst, case = summary
            print(
                f"ratio {timed} (the fastest peer's time over ours): geometric mean {mean:.2f}, "
                f"worst {worst:.2f} at {printable(case.label)}"
            )


def print_remarks(report: Report) -> None:
    for case in report.cases:
        for note in case.notes:
            print(printable(f"note: {case.label}: {note}"))
        if case.failure:
            print(printable(f"FAILED {case.label}: {case.failure}"))


def _parts(columns: list[str], rows: list[list[str]], room: int) -> list[list[int]]:
    """The columns in groups that fit the terminal, each led by the case. A folded number is unreadable."""
    widths = [3 + max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    widths[0] = min(widths[0], room // 2)
    parts = [[0]]
    for index in range(1, len(columns)):
        if len(parts[-1]) > 1 and sum(widths[each] for each in (*parts[-1], index)) > room:
            parts.append([0])
        parts[-1].append(index)
    return parts


def print_profile(profile: Profile) -> None:
    environment, ceilings = profile.environment, profile.ceilings
    print(
        f"{environment.gpu}, {environment.multiprocessors} multiprocessors, cold cache; "
        f"ceilings {figure(ceilings.tflops)} TFLOP/s and {ceilings.terabytes_per_second:.2f} TB/s\n"
    )
    for case in profile.cases:
        if case.failure:
            print(printable(f"FAILED {case.label}: {case.failure}"))
        else:
            _print_case(case, by_layers(profile, case))


def _print_case(case: CaseProfile, launches: list[LaunchProfile]) -> None:
    heading = f"{case.label}: {figure(case.microseconds)} µs a call"
    if rates := case.rates:
        heading += (
            f", {figure(rates.tflops)} TFLOP/s ({rates.compute_share:.0%}), "
            f"{rates.terabytes_per_second:.2f} TB/s ({rates.memory_share:.0%})"
        )
    tables = {heading: _speed, "resources": _resources}
    if any(launch.counters for launch in case.launches):
        tables["Nsight Compute"] = _counters
    for title, cells in tables.items():
        rows = [{"line": launch.line, **cells(launch)} for launch in launches]
        print_table(title, list(rows[0]), [list(row.values()) for row in rows])


def _speed(launch: LaunchProfile) -> dict[str, str]:
    rates, (low, high) = launch.rates, launch.interval_us
    return {
        ">µs": f"{launch.microseconds:.2f}",
        ">±": f"{(high - low) / 2:.2f}",
        ">share": f"{launch.share:.0%}",
        ">TFLOP/s": f"{figure(rates.tflops)} ({rates.compute_share:.0%})" if rates and launch.flops else "",
        ">TB/s": f"{rates.terabytes_per_second:.2f} ({rates.memory_share:.0%})" if rates else "",
        "bound": launch.bound,
    }


def _resources(launch: LaunchProfile) -> dict[str, str]:
    return {
        "kernel": launch.kernel,
        ">blocks": f"{launch.blocks}×{launch.threads}",
        ">SMs": str(launch.multiprocessors),
        ">waves": f"{launch.waves:.2f}",
        ">regs": str(launch.registers),
        ">shared": format_bytes(launch.shared_bytes),
        "occupancy": f"{launch.occupancy:.0%} ({launch.occupancy_limit})",
    }


def _counters(launch: LaunchProfile) -> dict[str, str]:
    return {
        f">{heading}": "" if (value := launch.counters.get(metric)) is None else f"{value * factor:.1f}"
        for metric, (heading, factor) in METRICS.items()
    }
