"""`kimectl profile`."""

from pathlib import Path
from typing import Annotated

import typer

from kimectl.cli.arguments import NoLock


def command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="PLAN|SPEC|FILE.py", help="A plan, a spec, a model's folder or a file of cases."
        ),
    ],
    dims: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="DIM=V", help="Profile this size, not every bucket's."),
    ] = None,
    no_lock: NoLock = False,
    ncu: Annotated[bool, typer.Option("--ncu", help="Add Nsight Compute's counters.")] = False,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the profile.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
) -> None:
    """Verify a plan, or cases in a Python file, then show each launch's time and what bounds it."""
    from functools import partial

    from kimectl.base.errors import CheckError
    from kimectl.bench.workloads import jobs_for, read_workloads
    from kimectl.build.builder import Builder
    from kimectl.callables.loading import is_python
    from kimectl.cli.arguments import parse_sizes
    from kimectl.cli.console import progress_bars, warn
    from kimectl.cli.outputs import PROFILE_JSON, TRACE_JSON, check_reports
    from kimectl.cli.tables import print_profile
    from kimectl.measure.method import Method
    from kimectl.profile.breakdown import write_profile, write_trace
    from kimectl.profile.callables import add_case_counters, profile_file
    from kimectl.profile.counters import add_counters
    from kimectl.profile.profiler import profile_jobs
    from kimectl.runtime.core.device import find_gpu
    from kimectl.verify.tooling import require_tool

    writers = [(path, write) for path, write in ((json, write_profile), (trace, write_trace)) if path]
    check_reports([(json, PROFILE_JSON), (trace, TRACE_JSON)], [file])
    sizes = parse_sizes(dims or [])
    if is_python(file):
        if ncu:
            require_tool("ncu")
        with progress_bars() as progress:
            profile = profile_file(file, sizes, device, progress)
        count = partial(add_case_counters, profile, file)
    else:
        workloads = read_workloads([file], [], None, sizes, no_lock=no_lock, warn=warn)
        gpu = find_gpu(device)
        if ncu:
            require_tool("ncu")
        with progress_bars() as progress:
            with Builder(warn, progress, gpu.target.name) as builder:
                jobs = jobs_for(workloads, builder, gpu, (), Method())
            profile = profile_jobs(jobs, gpu, progress)
        count = partial(add_counters, profile, jobs)
    try:
        if ncu:
            profile = count(f"cuda:{find_gpu(device).ordinal}")
    finally:  # the times stand without the counters
        print_profile(profile)
        for path, write in writers:
            write(profile, path)
    if failed := [case for case in profile.cases if case.failure]:
        raise CheckError(f"{failed[0].label}: {failed[0].failure}")
