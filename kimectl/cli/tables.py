"""Bench reports and profiles on the terminal, in tables narrow enough that no number folds."""

from kimectl.base.text import figure, printable
from kimectl.bench.export import ratios, table
from kimectl.bench.report import Report
from kimectl.cli.console import console, print_table
from kimectl.profile.breakdown import Profile
from kimectl.profile.tables import launch_tables, timeline_tables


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
        for title, (columns, rows) in launch_tables(profile, case) if case.launches else ():
            print_table(title, columns, rows)
        if timeline := case.timeline:
            for title, (columns, rows) in timeline_tables(timeline):
                print_table(title, columns, rows)
            print(*(printable(f"note: {note}") for note in (timeline.cost, *timeline.notes)), "", sep="\n")
        if case.failure:
            print(printable(f"FAILED {case.label}: {case.failure}"))
