"""`kimectl bench`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PLAN|SPEC...", help="Plans, specs, or CSV files with columns m, n, k."),
    ] = None,
    gemm: Annotated[
        list[str] | None, typer.Option(metavar="MxNxK", help="A plain product. May be repeated.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="The type of plain products.")] = "bf16",
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PEER", help="Add torch or torch.compile to cuBLASLt, or time no peer with none."
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Tune specs and products first.")] = False,
    dims: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="DIM=V", help="Measure this size, not every bucket's."),
    ] = None,
    cache: Annotated[str, typer.Option(help="cold rotates operands past L2; warm reuses one set.")] = "cold",
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report, with raw samples.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
) -> None:
    """Verify plans, then time them beside their peers."""
    from kimectl.bench.export import write_csv
    from kimectl.bench.page import write_html
    from kimectl.bench.report import Method, write_report
    from kimectl.bench.suite import run_orders
    from kimectl.building import Builder
    from kimectl.cli.console import warn
    from kimectl.cli.outputs import check_output
    from kimectl.cli.progress import progress_bars
    from kimectl.cli.report_table import print_report
    from kimectl.cli.workloads import choose_peers, orders_for, read_workloads
    from kimectl.errors import CheckError, InputError
    from kimectl.runtime.device import find_gpu

    if cache not in ("cold", "warm"):
        raise InputError(f"--cache is cold or warm, not '{cache}'")
    writers = [
        (path, write) for path, write in ((json, write_report), (csv, write_csv), (html, write_html)) if path
    ]
    for path, _ in writers:
        check_output(path, files or [])
    workloads = read_workloads(files or [], gemm or [], dtype, dims or [])
    peers = choose_peers(against or [])
    gpu = find_gpu(device)
    with progress_bars() as progress:
        with Builder(warn, progress, gpu.target.name, tune, device) as builder:
            orders = orders_for(workloads, builder, gpu, peers, Method(cache))
        report = run_orders(orders, f"cuda:{gpu.ordinal}", progress)
    print_report(report)
    for path, write in writers:
        write(report, path)
    if failed := [case for case in report.cases if case.failure]:
        raise CheckError(f"{failed[0].label}: {failed[0].failure}")
