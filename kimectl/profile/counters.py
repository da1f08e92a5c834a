"""Nsight Compute's counters and stalls for each launch of a profile."""

import csv
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from kimectl.base.errors import KimeError, MachineError
from kimectl.base.files import file_error
from kimectl.base.processes import child_environment
from kimectl.bench.runner import BenchJob, BenchWorker
from kimectl.plan.launch import LIBRARY
from kimectl.profile.breakdown import LaunchProfile, Profile
from kimectl.profile.stalls import Locate, Sampled, by_compiling, by_line_info, read_samples, worst_lines
from kimectl.runtime.core.device import Gpu, program_for
from kimectl.runtime.core.driver import check, cuda
from kimectl.sass.plans import PlanKernels
from kimectl.verify.tooling import Watched, call_under, require_tool

# Each metric's heading, and the factor from its base unit to the heading's.
METRICS = {
    "gpu__time_duration.sum": ("µs alone", 1e-3),
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": ("SM %", 1),
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": ("tensor %", 1),
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": ("DRAM %", 1),
    "dram__bytes.sum": ("DRAM MB", 1e-6),
    "lts__t_sector_hit_rate.pct": ("L2 hit %", 1),
    "sm__warps_active.avg.pct_of_peak_sustained_active": ("warps %", 1),
}
_OPTIONS = (
    *("--clock-control", "none", "--profile-from-start", "off", "--apply-rules", "no"),
    *("--metrics", ",".join(METRICS), "--section", "SourceCounters", "--import-source", "on"),
)

# How to find the lines of a kernel of this name, unless the code that ran has them.
Locator = Callable[[str], Locate | None]


def add_counters(
    profile: Profile, orders: Sequence[BenchJob], gpu: Gpu, folder: Path, warn: Callable[[str], None]
) -> Profile:
    """`orders` are the profile's own, all of one plan. One process serves all the cases that were right."""
    right = [
        replace(order, path=None) for order, case in zip(orders, profile.cases, strict=True) if case.launches
    ]
    plan = orders[0].plan
    kernels = PlanKernels(replace(plan, programs=(program_for(plan, gpu),)), folder, {}, warn)

    @cache
    def locator(name: str) -> Locate | None:
        try:
            return None if name == LIBRARY else by_compiling(kernels.pick(name), warn)
        except KimeError as error:  # as where nvdisasm is missing
            warn(f"the stalls of {name} are shown without source lines: {error}")
            return None

    return with_counters(profile, locator, _launch_each, right, f"cuda:{gpu.ordinal}")


def with_counters(
    profile: Profile, locator: Locator, launch_all: Callable[..., None], *arguments: object
) -> Profile:
    """`launch_all` makes one call of each case that has launches, between the profiler's start and stop."""
    if not (kernels := sum(each.is_kernel for case in profile.cases for each in case.launches)):
        return profile
    with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
        report = Path(folder, "launches.ncu-rep")
        export = "--export", str(report).replace("%", "%%")
        watched = call_under("ncu", (*_OPTIONS, *export), launch_all, *arguments)
        table = read_page(report, "raw", "--metrics", ",".join(METRICS)) if report.exists() else ""
        counters = iter(read_counters(watched, table, kernels))
        samples = iter(_samples(report, kernels))
        own_lines = cache(lambda: by_line_info(read_page(report, "source", "--print-source", "cuda,sass")))

        def counted(launch: LaunchProfile) -> LaunchProfile:
            if not launch.is_kernel:
                return launch
            stalls = worst_lines(next(samples), locator(launch.kernel) or own_lines())
            return replace(launch, counters=next(counters), stalls=stalls)

        cases = [replace(case, launches=tuple(map(counted, case.launches))) for case in profile.cases]
    return replace(profile, cases=tuple(cases))


def _samples(report: Path, launches: int) -> list[list[Sampled]]:
    """The page does not number its tables, so unless each launch has just one, they are asked for in turn."""

    def tables(*options: str) -> list[list[Sampled]]:
        return read_samples(read_page(report, "source", "--print-source", "sass", *options))

    if len(found := tables()) == launches:
        return found
    each = (tables("--launch-skip", str(skip), "--launch-count", "1") for skip in range(launches))
    return [own[0] if own else [] for own in each]


def read_page(report: Path, page: str, *options: str) -> str:
    """As CSV. Where ncu has nothing to show, such as lines for code that has none, it has no rows."""
    command = [require_tool("ncu"), "--import", report.name, "--csv", "--print-units", "base", "--page", page]
    environment = child_environment() | {"LC_ALL": "C"}
    try:
        done = subprocess.run([*command, *options], cwd=report.parent, env=environment, capture_output=True)
    except OSError as error:
        raise file_error("run", command[0], error) from None
    return done.stdout.decode(errors="replace")


def read_counters(watched: Watched, table: str, launches: int) -> list[dict[str, float | None]]:
    """The metrics of each launch, in order, from the raw page. One that the GPU lacks is None."""
    if "ERR_NVGPUCTRPERM" in watched.log + watched.output:
        raise MachineError(
            "ncu may not read this GPU's counters (ERR_NVGPUCTRPERM); run as root, give a container "
            "--cap-add SYS_ADMIN, or load the driver with NVreg_RestrictProfilingToAdminUsers=0"
        )
    rows = csv.DictReader(line for line in table.splitlines() if line.startswith('"'))
    found = [{metric: _number(row.get(metric) or "") for metric in METRICS} for row in rows if row.get("ID")]
    if watched.error or not watched.finished or len(found) != launches or "==ERROR==" in watched.log:
        raise MachineError(
            f"ncu could not profile the plan's {launches} launches; it needs a version that knows this GPU "
            f"and driver, and no other profiler or DCGM on the counters:\n{watched.last_words}"
            + (f"\n{watched.error}" if watched.error else "")
        )
    return found


def _number(text: str) -> float | None:
    return float(text.replace(",", "")) if text[:1].isdigit() else None


def _launch_each(orders: Sequence[BenchJob], device: str) -> None:
    runner = BenchWorker(device)
    for order in orders:
        _launch(runner, order)


def _launch(runner: BenchWorker, order: BenchJob) -> None:
    tested = runner.set_up(order, rotation_bytes=0)
    runner.tools.stream.synchronize()
    check(cuda.cuProfilerStart())
    tested.enqueue(tested.guarded.rotation[0])
    runner.tools.stream.synchronize()
    check(cuda.cuProfilerStop())
