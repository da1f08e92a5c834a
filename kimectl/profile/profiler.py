"""Timing each launch where it runs, among its neighbours.

Launches overlap, and an event between two would part them. So each prefix of the chain gets a graph, and a
launch's time is what it adds to the prefix before it. A whole call runs ahead of every prefix: it leaves L2
and the power draw as they are in use, and its own time cancels in the differences.
"""

from collections.abc import Sequence

from kimectl.base.errors import InputError
from kimectl.base.processes import Worker, WorkerLost
from kimectl.bench.runner import BenchJob, BenchWorker
from kimectl.measure.method import Ceilings
from kimectl.measure.timing import Replay, Timer, graph_replay, rotating_calls, rough_microseconds
from kimectl.plan.launch import Launch
from kimectl.planner.kernels import Progress
from kimectl.profile.breakdown import CaseProfile, Profile, break_down, running_steps
from kimectl.runtime.core.device import Gpu, program_for
from kimectl.verify.plan_under_test import PlanUnderTest

# The graphs together grow with the square of the launches.
MOST_LAUNCHES = 512
GRAPH_LAUNCHES, _LONG_CHAIN = 2048, 64
_ROUNDS, _SAMPLE_MILLISECONDS = 20, 3
CASE_SECONDS = 900.0


def profile_jobs(jobs: Sequence[BenchJob], gpu: Gpu, progress: Progress | None = None) -> Profile:
    for job in jobs:
        steps = running_steps(program_for(job.plan, gpu), job.dims, gpu.multiprocessors)
        if len(steps) > MOST_LAUNCHES:
            raise InputError(
                f"{job.plan.name} has {len(steps)} launches a call, and profile takes at most "
                f"{MOST_LAUNCHES}; time its lines with `kimectl bench --lines`"
            )
    cases = []
    with Worker(BenchWorker, f"cuda:{gpu.ordinal}") as worker:
        ceilings = worker.call(CASE_SECONDS, BenchWorker.ceilings)
        environment = worker.call(CASE_SECONDS, BenchWorker.environment)
        for done, job in enumerate(jobs):
            if progress:
                progress("profiling", done, len(jobs))
            try:
                cases.append(worker.call(CASE_SECONDS, _profile, job, ceilings))
            except WorkerLost as error:
                cases.append(CaseProfile(job.plan.name, job.dims, failure=str(error)))
    return Profile(environment, ceilings, tuple(cases))


def _profile(runner: BenchWorker, job: BenchJob, ceilings: Ceilings) -> CaseProfile:
    # Whole calls get every second set of operands, and those alone must outgrow L2.
    gpu = runner.tools.gpu
    tested = runner.set_up(job, 2 * job.rotation_on(gpu))
    if fault := tested.verify().fault:
        return CaseProfile(job.plan.name, job.dims, failure=fault)
    program = program_for(job.plan, gpu)
    chain = [step.launch for step in running_steps(program, job.dims, gpu.multiprocessors)]
    replays = [_prefix_replay(tested, chain, length) for length in range(len(chain) + 1)]
    samples = race_prefixes(runner.timer, replays)
    launches = break_down(program, job.dims, samples, gpu.multiprocessors, ceilings)
    return CaseProfile(job.plan.name, job.dims, sum(each.microseconds for each in launches), launches)


def race_prefixes(timer: Timer, replays: Sequence[Replay]) -> list[list[float]]:
    """The samples of each prefix, from the empty one to the whole chain."""
    rounds = _ROUNDS if len(replays) - 1 <= _LONG_CHAIN else _ROUNDS // 2
    return list(timer.race(dict(enumerate(replays)), rounds, _SAMPLE_MILLISECONDS).values())


def _prefix_replay(tested: PlanUnderTest, chain: Sequence[Launch], length: int) -> Replay:
    """Each of its calls is the whole chain, and then the first `length` launches on the next operands."""
    guarded, prefix = tested.guarded, tested.launching(chain[:length])
    calls = rotating_calls(guarded, rough_microseconds(tested.flops, tested.bytes))
    turns = list(zip(calls[::2], calls[1::2], strict=False))[: GRAPH_LAUNCHES // (2 * len(chain))]

    def enqueue() -> None:
        for first, second in turns:
            tested.enqueue(first)
            prefix(second)

    return graph_replay(guarded.reference.tools, enqueue, len(turns))
