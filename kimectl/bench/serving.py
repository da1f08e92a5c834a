"""What a plan costs a server besides its kernels: calls on the host, refits and loading."""

import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import StrPath
from kimectl.base.processes import call_in_child
from kimectl.plan.file import read_plan
from kimectl.runtime.core.device import context_of, driver_version, find_gpu, program_for
from kimectl.runtime.loading import load
from kimectl.spec.check import check_spec
from kimectl.verify.live import repeats_itself

_LOADS, _LOADING_SECONDS = 8, 600.0


@dataclass(frozen=True)
class Cost:
    """Medians, in microseconds."""

    name: str
    us: float
    baseline: str = ""
    baseline_us: float | None = None


@dataclass(frozen=True)
class Serving:
    plan: str
    key: str
    gpu: str
    driver: str
    dims: dict[str, int]  # of the calls
    launches: int
    weight_bytes: int
    costs: tuple[Cost, ...]


def measure_serving(
    plan_path: StrPath, device: str, warn: Callable[[str], None], document: Mapping[str, Any] | None = None
) -> Serving:
    """It uses seeded random weights, whatever the plan holds. A wrong result raises CheckError.

    `document` is the spec from which the file has just been built. Only with it can a Python reference run.
    """
    plan, gpu = read_plan(plan_path), find_gpu(device)
    plan = replace(plan, values={}, spec=document or plan.spec)
    bucket = program_for(plan, gpu).buckets[0]
    if not repeats_itself(check_spec(plan.spec, plan.name).graph):
        raise InputError(
            f"{plan_path}: --serving verifies a call by repeating it, and this plan's state moves on "
            "with each; use `kimectl bench` without it"
        )
    if not importlib.util.find_spec("torch"):
        raise MachineError("the serving benchmark needs torch; install it with `pip install torch`")
    with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
        plan.save(stripped := Path(folder, "stripped.kime"))
        # Only a new process has a first load.
        first, *later = call_in_child(_LOADING_SECONDS, _time_loads, stripped, gpu.ordinal)
        from kimectl.bench.serving_torch import time_calls_and_refits

        timed = time_calls_and_refits(plan, gpu, Path(folder), warn)
    costs = (
        *(Cost(*row) for row in timed),
        Cost("load stripped, first in a process", first),
        Cost("load stripped, later", statistics.median(later)),
    )
    weight_bytes = sum(weight.bytes for weight in plan.weights)
    return Serving(
        plan.name,
        plan.key,
        gpu.name,
        driver_version(),
        dict(bucket.dims),
        len(bucket.steps),
        weight_bytes,
        costs,
    )


def _time_loads(path: Path, ordinal: int) -> list[float]:
    context_of(find_gpu(ordinal))
    times = []
    for _ in range(_LOADS):
        start = time.perf_counter()
        with load(path, ordinal):
            times.append(1e6 * (time.perf_counter() - start))
    return times
