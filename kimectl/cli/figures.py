"""`python -m kimectl.cli.figures`: measures the published figures, and writes them into the manual."""

import time
from pathlib import Path
from typing import Annotated

import typer

from kimectl.base.errors import CheckError, InputError
from kimectl.base.files import read_file, write_file
from kimectl.bench.figures.groups import GROUPS, choose_groups
from kimectl.bench.figures.measuring import measure_groups
from kimectl.bench.figures.plot import ratio_plot
from kimectl.bench.figures.tables import case_table, fill_page, markdown_blocks, summary_table
from kimectl.bench.report import read_report, write_report
from kimectl.cli import main
from kimectl.cli.console import print_table, warn
from kimectl.cli.outputs import BENCH_JSON, PLOT, check_reports
from kimectl.cli.report_table import print_remarks
from kimectl.runtime.core.device import find_gpu

_LARGEST_PAGE = 1 << 20

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, add_completion=False
)
Folder = Annotated[
    Path, typer.Argument(metavar="FOLDER", help="Holds a report for each group, and lock files.")
]


@app.command()
def measure(
    folder: Folder,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="GROUP...", help=f"Of {', '.join(GROUPS)}. The default is all."),
    ] = None,
    tune: Annotated[bool, typer.Option(help="Tune what the folder's lock files lack.")] = True,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
) -> None:
    """Tune, verify and time groups of cases beside their peers."""
    start, groups, reports = time.monotonic(), choose_groups(names or []), {}
    check_reports([(folder / f"{group.name}.json", BENCH_JSON) for group in groups], [])
    for group, report in measure_groups(groups, find_gpu(device), folder / "locks", tune, warn):
        write_report(report, folder / f"{group.name}.json")
        reports[group.name] = report
        print_table(f"{group.name}, after {time.monotonic() - start:.0f} s", *case_table(report))
        print_remarks(report)
    print_table("summary", *summary_table(reports))
    if failed := [case for report in reports.values() for case in report.cases if case.failure]:
        raise CheckError(f"{len(failed)} cases failed; the first, {failed[0].label}: {failed[0].failure}")


@app.command()
def publish(
    folder: Folder,
    page: Annotated[Path, typer.Option(help="The Markdown page whose marked tables to replace.")],
    plot: Annotated[Path, typer.Option(help="The SVG file to write.")],
) -> None:
    """Turn a folder's reports into tables and a plot. It needs no GPU."""
    reports = {name: read_report(path) for name in GROUPS if (path := folder / f"{name}.json").exists()}
    if not reports:
        raise InputError(f"{folder} has no group's report; run `make figures` first")
    check_reports([(plot, PLOT)], [page])
    try:
        old = read_file(page, _LARGEST_PAGE, "a Markdown page").decode()
    except UnicodeDecodeError:
        raise InputError(f"{page} is not a Markdown page in UTF-8") from None
    text, homeless = fill_page(old, markdown_blocks(reports))
    for name in homeless:
        warn(f"{page} has no place for a table: add the lines <!-- figures: {name} --> and <!-- end -->")
    if absent := [name for name in GROUPS if name not in reports]:
        warn(f"{folder} has no report of {', '.join(absent)}")
    write_file(page, text)
    write_file(plot, ratio_plot(reports))
    print_table("summary", *summary_table(reports))


if __name__ == "__main__":
    main(app)
