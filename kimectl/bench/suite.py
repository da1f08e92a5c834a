"""The parent's half of `bench`: each case goes to a worker, which a faulty kernel may bring down."""

from collections.abc import Sequence

from kimectl.bench.report import Case, Report
from kimectl.bench.runner import COMPILED, Order, Runner
from kimectl.bench.worker import Worker, WorkerLost
from kimectl.planner.kernels import Progress

_CASE_SECONDS, _COMPILED_CASE_SECONDS = 120.0, 900.0


def run_orders(orders: Sequence[Order], device: str, progress: Progress | None = None) -> Report:
    cases: list[Case] = []
    with Worker(Runner, device) as worker:
        ceilings = worker.call(_CASE_SECONDS, Runner.ceilings)
        for done, order in enumerate(orders):
            if progress:
                progress("measuring", done, len(orders))
            seconds = _COMPILED_CASE_SECONDS if COMPILED in order.peers else _CASE_SECONDS
            try:
                cases += worker.call(seconds, Runner.measure, order)
            except WorkerLost as error:
                cases.append(Case(order.plan.name, order.dims, 0, 0, (), 0, (), failure=str(error)))
        environment = worker.call(_CASE_SECONDS, Runner.environment)
    return Report(environment, orders[0].method, ceilings, tuple(cases))
