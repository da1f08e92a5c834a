"""`python -m tests.perf.figures`: measures the published figures, and writes them into the manual."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from kimectl.base.errors import CheckError, InputError
from kimectl.base.files import read_file, write_file
from kimectl.bench.report import Report, read_report, write_report
from kimectl.cli import main
from kimectl.cli.console import print_table, warn
from kimectl.cli.outputs import BENCH_JSON, FileKind, check_reports
from kimectl.cli.tables import print_remarks
from kimectl.runtime.core.device import find_gpu
from tests.perf.groups import GROUPS, choose_groups
from tests.perf.measuring import measure_groups
from tests.perf.plot import ratio_plot
from tests.perf.tables import case_table, fill_page, markdown_blocks, summary_table

_LARGEST_PAGE = 1 << 20
PLOT = FileKind("a plot of kimectl's", rb"\s*<svg.*time over kimectl's")

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, add_completion=False
)
Folder = Annotated[
    Path,
    typer.Argument(metavar="FOLDER", help="Holds a report for each group, lock files and the tuner's races."),
]


def _stored(folder: Path, names: Iterable[str]) -> dict[str, Report]:
    return {name: read_report(path) for name in names if (path := folder / f"{name}.json").exists()}


def _finished(folder: Path, names: Iterable[str]) -> dict[str, Report]:
    stored = _stored(folder, names)
    return {name: report for name, report in stored.items() if not any(case.failure for case in report.cases)}


@app.command()
def measure(
    folder: Folder,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="GROUP...", help=f"Of {', '.join(GROUPS)}. The default is all."),
    ] = None,
    tune: Annotated[bool, typer.Option(help="Tune what the folder's lock files lack.")] = True,
    resume: Annotated[
        bool, typer.Option(help="Skip the groups whose reports are there, with no failure.")
    ] = False,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
) -> None:
    """Tune, verify and time groups of cases beside their peers."""
    start, groups = time.monotonic(), choose_groups(names or [])
    check_reports([(folder / f"{group.name}.json", BENCH_JSON) for group in groups], [])
    reports = _finished(folder, [group.name for group in groups]) if resume else {}
    if remaining := [group for group in groups if group.name not in reports]:
        for group, report in measure_groups(remaining, find_gpu(device), folder, tune, warn):
            write_report(report, folder / f"{group.name}.json")
            reports[group.name] = report
            print_table(f"{group.name}, after {time.monotonic() - start:.0f} s", *case_table(report))
            print_remarks(report)
    print_table("summary", *summary_table({group.name: reports[group.name] for group in groups}))
    if failed := [case for report in reports.values() for case in report.cases if case.failure]:
        raise CheckError(f"{len(failed)} cases failed; the first, {failed[0].label}: {failed[0].failure}")


@app.command()
def publish(
    folder: Folder,
    page: Annotated[Path, typer.Option(help="The Markdown page whose marked tables to replace.")],
    plot: Annotated[Path, typer.Option(help="The SVG file to write.")],
) -> None:
    """Turn a folder's reports into tables and a plot. It needs no GPU."""
    reports = _stored(folder, GROUPS)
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
