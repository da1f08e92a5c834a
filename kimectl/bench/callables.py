"""`bench FILE.py`: a file's cases, verified and timed as a plan is."""

from collections.abc import Sequence
from dataclasses import replace

from kimectl.base.processes import WorkerLost
from kimectl.bench.report import OURS, Case, Report, Timing
from kimectl.bench.runner import CASE_SECONDS, failed
from kimectl.callables.worker import LOADING_SECONDS, CaseProcess, CaseWorker, SizedCase, admit
from kimectl.measure.extras import joules
from kimectl.measure.method import Method
from kimectl.measure.sensors import Sensors
from kimectl.planner.kernels import Progress
from kimectl.runtime.core.driver import check, cuda


def bench_file(
    process: CaseProcess,
    cases: Sequence[SizedCase],
    device: str,
    method: Method,
    energy: bool,
    progress: Progress | None,
) -> Report:
    process.call(LOADING_SECONDS, CaseWorker.start, device)
    ceilings, results = process.call(CASE_SECONDS, CaseWorker.ceilings), []
    environment = process.call(CASE_SECONDS, CaseWorker.environment)
    for done, case in enumerate(cases):
        if progress:
            progress("measuring", done, len(cases))
        results.append(_measure(process, case, device, method, energy))
    return Report(environment, method, ceilings, tuple(results))


def _measure(process: CaseProcess, case: SizedCase, device: str, method: Method, energy: bool) -> Case:
    if fault := admit(process, case, device):
        return failed(case.name, dict(case.dims), fault)
    try:
        return process.call(max(case.timeout, CASE_SECONDS), _time, method, energy)
    except WorkerLost as error:
        return failed(case.name, dict(case.dims), f"while it was timed: {error}")


def _time(worker: CaseWorker, method: Method, energy: bool) -> Case:
    found, timer, gpu = worker.admitted, worker.runner.timer, worker.runner.tools.gpu
    tested, flops = found.tested, found.case.flops
    case = Case(found.case.name, found.case.dims, flops, found.bytes, (), 0, ())
    copies, copies_apart = (
        tested.copies_for(
            method.rotation_for(flops, found.bytes, apart=apart), found.bytes, found.microseconds
        )
        for apart in (False, True)
    )
    calls = tested.successive(copies, found.microseconds)
    replay, notes = tested.replay(calls), []
    tested.rewind()
    samples = timer.race({OURS: replay}, method.rounds, method.sample_ms)[OURS]
    if tested.has_overflowed:
        notes.append("repeated calls took its updated tensors past finite values, which can change its time")
    latency = tested.latencies(copies, replay)
    used = joules(Sensors(gpu), timer, replay) if energy else None
    if fault := tested.judge_again(calls):
        return replace(case, failure=f"after back-to-back calls, {fault}")

    calls = tested.successive(copies_apart, found.microseconds, apart=True)
    tested.rewind()
    apart = timer.race_apart({OURS: tested.replay(calls)}, method.rounds, method.sample_ms)[OURS]
    if fault := tested.judge_again(calls):
        return replace(case, failure=f"after calls apart, {fault}")
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
    cache_bytes = check(cuda.cuDeviceGetAttribute(attribute, check(cuda.cuDeviceGet(gpu.ordinal))))
    if method.cache == "cold" and copies * tested.touched_bytes(found.bytes) < cache_bytes:
        notes.append(f"its inputs are so small that all {copies} copies fit in L2")
    timing = Timing(OURS, tuple(samples), found.error, latency, used, apart=tuple(apart))
    return replace(case, timings=(timing,), notes=tuple(notes))
