"""Nsight Compute's counters for each launch of a profile."""

import csv
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from kimectl.base.errors import MachineError
from kimectl.bench.runner import BenchJob, BenchWorker
from kimectl.profile.breakdown import LaunchProfile, Profile
from kimectl.runtime.core.driver import check, cuda
from kimectl.verify.tooling import Watched, call_under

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
    *("--clock-control", "none", "--profile-from-start", "off"),
    *("--csv", "--print-units", "base", "--metrics", ",".join(METRICS)),
)


def add_counters(profile: Profile, orders: Sequence[BenchJob], device: str) -> Profile:
    """`orders` are the profile's own. One process serves all the cases that were right."""
    right = [
        replace(order, path=None) for order, case in zip(orders, profile.cases, strict=True) if case.launches
    ]
    return with_counters(profile, _launch_each, right, device)


def with_counters(profile: Profile, launch_all: Callable[..., None], *arguments: object) -> Profile:
    """`launch_all` makes one call of each case that has launches, between the profiler's start and stop."""
    if not (kernels := sum(each.is_kernel for case in profile.cases for each in case.launches)):
        return profile
    found = iter(read_counters(call_under("ncu", _OPTIONS, launch_all, *arguments), kernels))

    def counted(launch: LaunchProfile) -> LaunchProfile:
        return replace(launch, counters=next(found)) if launch.is_kernel else launch

    cases = [replace(case, launches=tuple(map(counted, case.launches))) for case in profile.cases]
    return replace(profile, cases=tuple(cases))


def read_counters(watched: Watched, launches: int) -> list[dict[str, float | None]]:
    """The metrics of each launch, in order. One that the GPU lacks is None."""
    if "ERR_NVGPUCTRPERM" in watched.log + watched.output:
        raise MachineError(
            "ncu may not read this GPU's counters (ERR_NVGPUCTRPERM); run as root, give a container "
            "--cap-add SYS_ADMIN, or load the driver with NVreg_RestrictProfilingToAdminUsers=0"
        )
    lines = itertools.dropwhile(lambda line: not line.startswith('"ID"'), watched.log.splitlines())
    found: dict[str, dict[str, float | None]] = {}
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        value = row["Metric Value"].replace(",", "")
        found.setdefault(row["ID"], {})[row["Metric Name"]] = float(value) if value[:1].isdigit() else None
    if watched.error or not watched.finished or len(found) != launches or "==ERROR==" in watched.log:
        raise MachineError(
            f"ncu could not profile the plan's {launches} launches; it needs a version that knows this GPU "
            f"and driver, and no other profiler or DCGM on the counters:\n{watched.last_words}"
            + (f"\n{watched.error}" if watched.error else "")
        )
    return list(found.values())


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
