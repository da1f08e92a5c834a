"""`kimectl profile`."""

from pathlib import Path
from typing import Annotated

import typer

from kimectl.cli.arguments import NoLock


def command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="PLAN|SPEC|FILE.py",
            help="A plan, a spec, a model's folder, an ONNX file or a file of cases.",
        ),
    ],
    dims: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="DIM=V", help="Profile this size, not every bucket's."),
    ] = None,
    no_lock: NoLock = False,
    ncu: Annotated[bool, typer.Option("--ncu", help="Add Nsight Compute's counters and stalls.")] = False,
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Record when each block and warp starts, waits and ends.")
    ] = False,
    apart: Annotated[
        bool, typer.Option("--apart", help="Record with an ordinary kernel between calls.")
    ] = False,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the profile.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page.")] = None,
) -> None:
    """Verify a plan, or cases in a Python file, then show each launch's time and what bounds it."""
    from functools import partial

    from kimectl.base.errors import CheckError, InputError
    from kimectl.bench.workloads import jobs_for, read_workloads
    from kimectl.build.builder import Builder
    from kimectl.callables.loading import is_python
    from kimectl.cli.arguments import parse_sizes
    from kimectl.cli.console import progress_bars, warn
    from kimectl.cli.outputs import PROFILE_HTML, PROFILE_JSON, TRACE_JSON, check_reports
    from kimectl.cli.tables import print_profile
    from kimectl.measure.method import Method
    from kimectl.profile.breakdown import write_profile, write_trace
    from kimectl.profile.callables import add_case_counters, profile_file
    from kimectl.profile.counters import add_counters
    from kimectl.profile.page import write_html
    from kimectl.profile.profiler import profile_jobs
    from kimectl.profile.timeline.recorder import add_timelines, chain_of
    from kimectl.profile.timeline.trace import write_timelines
    from kimectl.runtime.core.device import find_gpu, program_for
    from kimectl.verify.tooling import require_tool

    if apart and not timeline:
        raise InputError("--apart says how to record a timeline, so it needs --timeline")
    if timeline and is_python(file):
        raise InputError(
            f"{file}: --timeline compiles kernels again with markers, so it takes a plan, a spec or a "
            "model's folder; --ncu lists where a Python case stalls"
        )
    check_reports([(json, PROFILE_JSON), (trace, TRACE_JSON), (html, PROFILE_HTML)], [file])
    sizes = parse_sizes(dims or [])
    if is_python(file):
        if ncu:
            require_tool("ncu")
        with progress_bars() as progress:
            profile = profile_file(file, sizes, device, progress)
        count = partial(add_case_counters, path=file, device=f"cuda:{find_gpu(device).ordinal}")
    else:
        workloads = read_workloads([file], [], None, sizes, no_lock=no_lock, warn=warn)
        gpu = find_gpu(device)
        if ncu:
            require_tool("ncu")
        with progress_bars() as progress:
            with Builder(warn, progress, gpu.target.name) as builder:
                jobs = jobs_for(workloads, builder, gpu, (), Method())
            program = program_for(jobs[0].plan, gpu)
            chains = [chain_of(job, program, file.parent, gpu.multiprocessors) for job in jobs if timeline]
            profile = profile_jobs(jobs, gpu, progress)
            if timeline:
                profile = add_timelines(profile, jobs, chains, gpu, apart, progress)
        count = partial(add_counters, orders=jobs, gpu=gpu, folder=file.parent, warn=warn)
    try:
        if ncu:
            profile = count(profile)
    finally:  # the times stand without the counters
        print_profile(profile)
        if json:
            write_profile(profile, json)
        if trace and timeline:
            write_timelines(profile, trace, warn)
        elif trace:
            write_trace(profile, trace)
        if html:
            write_html(profile, html)
    if failed := [case for case in profile.cases if case.failure]:
        raise CheckError(f"{failed[0].label}: {failed[0].failure}")
