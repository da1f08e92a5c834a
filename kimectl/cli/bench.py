"""`kimectl bench`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kimectl.cli.arguments import NoLock


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PLAN|SPEC|FILE.py...",
            help="Plans, specs, models' folders, ONNX files, CSV files of shapes, or Python files of cases.",
        ),
    ] = None,
    gemm: Annotated[
        list[str] | None, typer.Option(metavar="MxNxK", help="A plain product. May be repeated.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="The type of plain products and convolutions (bf16), or of a model (its own)."),
    ] = None,
    direction: Annotated[
        list[str] | None,
        typer.Option(
            metavar="D", help="Of a CSV file's convolutions: forward (the default), dgrad or wgrad."
        ),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="A", help="Compile specs for this architecture, not the GPU's best.")
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PEER",
            help="Add torch, torch.compile or a function FILE.py:NAME to cuBLASLt, or drop that with none.",
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Tune specs and products first.")] = False,
    no_lock: NoLock = False,
    dims: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="DIM=V", help="Measure this size, not every bucket's."),
    ] = None,
    cache: Annotated[str, typer.Option(help="cold rotates operands past L2; warm reuses one set.")] = "cold",
    lines: Annotated[bool, typer.Option("--lines", help="Also verify and time each line alone.")] = False,
    energy: Annotated[
        bool, typer.Option("--energy", help="Measure the energy of a call; adds 1.5 s a side and case.")
    ] = False,
    serving: Annotated[
        bool, typer.Option("--serving", help="Measure what it costs to serve one plan or spec instead.")
    ] = False,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report, with raw samples.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
) -> None:
    """Verify plans, or cases in Python files, then time them beside their peers."""
    from kimectl.base.errors import CheckError, InputError
    from kimectl.bench.api import run_bench
    from kimectl.bench.export import write_csv
    from kimectl.bench.page import write_html
    from kimectl.bench.report import write_report
    from kimectl.bench.shapes import SHAPE_SUFFIXES
    from kimectl.callables.loading import is_python
    from kimectl.cli.arguments import parse_product, parse_sizes
    from kimectl.cli.console import progress_bars, warn
    from kimectl.cli.outputs import BENCH_CSV, BENCH_HTML, BENCH_JSON, SERVING_JSON, check_reports
    from kimectl.cli.tables import print_report

    writers = [
        (path, write) for path, write in ((json, write_report), (csv, write_csv), (html, write_html)) if path
    ]
    reports = (json, SERVING_JSON if serving else BENCH_JSON), (csv, BENCH_CSV), (html, BENCH_HTML)
    files = files or []
    check_reports(reports, files)
    if serving:
        others = (gemm, dtype, direction, arch, against, dims, lines, energy, csv, html, cache != "cold")
        if any(others) or len(files) != 1 or files[0].suffix.lower() in SHAPE_SUFFIXES or is_python(files[0]):
            raise InputError(
                "--serving takes one plan or spec, and only --tune, --no-lock, --device and --json"
            )
        return _serve(files[0], tune, no_lock, device, json)
    with progress_bars() as progress:
        report = run_bench(
            *files,
            gemm=[parse_product(word) for word in gemm or ()],
            dtype=dtype,
            direction=direction or (),
            arch=arch,
            against=against or (),
            tune=tune,
            lock=not no_lock,
            dims=parse_sizes(dims or ()),
            cache=cache,
            lines=lines,
            energy=energy,
            device=device,
            progress=progress,
            warn=warn,
        )
    print_report(report)
    for path, write in writers:
        write(report, path)
    if failed := [case for case in report.cases if case.failure]:
        raise CheckError(f"{failed[0].label}: {failed[0].failure}")


def _serve(path: Path, tune: bool, no_lock: bool, device: str, json: Path | None) -> None:
    import tempfile

    from kimectl.bench.workloads import plan_of, read_workloads
    from kimectl.build.builder import Builder
    from kimectl.cli.console import progress_bars, warn
    from kimectl.plan.model import Plan
    from kimectl.runtime.core.device import find_gpu

    (workload,) = read_workloads([path], [], None, {}, no_lock=no_lock, warn=warn)
    gpu = find_gpu(device)
    if isinstance(workload.source, Plan):
        _report_serving(path, json, device)
        return
    with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
        compiled = Path(folder, f"{path.stem or 'model'}.kime")
        with progress_bars() as progress, Builder(warn, progress, gpu.target.name, tune, device) as builder:
            (built := plan_of(workload, builder)).save(compiled)
        _report_serving(compiled, json, device, built.spec)


def _report_serving(
    plan_path: Path, json_path: Path | None, device: str, document: Mapping[str, Any] | None = None
) -> None:
    import json

    from kimectl.base.files import write_file
    from kimectl.base.records import to_data
    from kimectl.base.sizes import format_dims
    from kimectl.base.text import format_bytes
    from kimectl.bench.serving import measure_serving
    from kimectl.cli.console import print_table, warn

    serving = measure_serving(plan_path, device, warn, document)
    title = (
        f"{serving.plan} on {serving.gpu}: {serving.launches} launches at {format_dims(serving.dims)}, "
        f"{format_bytes(serving.weight_bytes)} of weights; a call's cost is the host's time"
    )
    rows = []
    for cost in serving.costs:
        baseline = ("", "")
        if cost.baseline_us:
            baseline = f"{cost.baseline_us:,.1f}", f"{cost.us / cost.baseline_us:.2f}"
        rows.append((cost.name, f"{cost.us:,.1f}", cost.baseline, *baseline))
    print_table(title, ("cost", ">µs", "baseline", ">its µs", ">times the baseline"), rows)
    if json_path:
        write_file(json_path, json.dumps(to_data(serving), indent=1) + "\n")
