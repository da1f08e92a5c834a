"""A bench report on the terminal."""

from kimectl.bench.export import figure, printable, ratios, table
from kimectl.bench.report import Report
from kimectl.cli.console import print_table


def print_report(report: Report) -> None:
    columns, rows = table(report)
    if rows:
        method, ceilings = report.method, report.ceilings
        title = (
            f"{report.environment.gpu}, {method.cache} cache, median of {method.rounds} rounds; "
            f"ceilings {figure(ceilings.tflops)} TFLOP/s and {ceilings.terabytes_per_second:.2f} TB/s"
        )
        print_table(printable(title), columns, rows)
    for case in report.cases:
        if case.failure:
            print(printable(f"FAILED {case.label}: {case.failure}"))
    if summary := ratios(report.cases):
        mean, worst, case = summary
        print(
            f"ratio (the fastest peer's time over ours): geometric mean {mean:.2f}, "
            f"worst {worst:.2f} at {printable(case.label)}"
        )
