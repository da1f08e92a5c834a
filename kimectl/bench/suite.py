"""The parent's half of `bench`: each case goes to a worker, which a faulty kernel may bring down."""

from collections.abc import Sequence

from kimectl.base.worker import Worker, WorkerLost
from kimectl.bench.report import Case, Report
from kimectl.bench.runner import COMPILED, BenchJob, Runner
from kimectl.families.task import Dims
from kimectl.planner.kernels import Progress

CASE_SECONDS, COMPILING_SECONDS = 120.0, 900.0


def failed(name: str, dims: Dims, failure: str) -> Case:
    return Case(name, dims, 0, 0, (), 0, (), failure=failure)


def measure(worker: Worker[Runner], order: BenchJob, verifying_seconds: float = CASE_SECONDS) -> list[Case]:
    try:
        case = worker.call(verifying_seconds, Runner.admit, order)
        seconds = COMPILING_SECONDS if COMPILED in order.peers else CASE_SECONDS
        return [case] if case.failure else worker.call(seconds, Runner.race)
    except WorkerLost as error:
        return [failed(order.plan.name, order.dims, str(error))]


def run_orders(orders: Sequence[BenchJob], device: str, progress: Progress | None = None) -> Report:
    cases: list[Case] = []
    with Worker(Runner, device) as worker:
        ceilings = worker.call(CASE_SECONDS, Runner.ceilings)
        for done, order in enumerate(orders):
            if progress:
                progress("measuring", done, len(orders))
            cases += measure(worker, order)
        environment = worker.call(CASE_SECONDS, Runner.environment)
    return Report(environment, orders[0].method, ceilings, tuple(cases))
