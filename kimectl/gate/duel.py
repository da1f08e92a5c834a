"""Pairs of plans, verified and timed against each other in one fresh process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kimectl.base.worker import Worker, WorkerLost
from kimectl.bench.report import CUBLASLT
from kimectl.families.task import Dims
from kimectl.gate.referee import BASE, NEW, Referee
from kimectl.measure.sensors import Conditions, worst_conditions
from kimectl.plan.model import Plan
from kimectl.runtime.core.device import find_gpu

__all__ = ["Conditions", "Pair", "PairSamples", "duel"]

_STEP_SECONDS = 120.0


@dataclass(frozen=True)
class Pair:
    """Both sides run on seeded random weights. `base` may be `new` itself, and is still loaded and timed."""

    base: Plan
    new: Plan
    dims: Dims
    floors: bool  # whether to time cuBLASLt too
    extra_calls: float = 0.0  # the share of extra launches that NEW makes for each counted call


@dataclass(frozen=True)
class PairSamples:
    """Microseconds a call, for each block. There are none after a failure."""

    base: tuple[float, ...]
    new: tuple[float, ...]
    cublaslt: tuple[float, ...] = ()
    failure: str = ""


def duel(pairs: Sequence[Pair], seed: int) -> tuple[list[PairSamples], Conditions]:
    """An even seed loads NEW first, and an odd one BASE. After a fault, the other pairs get a new process."""
    gpu = find_gpu()
    results: dict[int, PairSamples] = {}
    readings = []
    # Pairs of one spec and size run together, and share their reference.
    order = sorted(range(len(pairs)), key=lambda index: (pairs[index].new.name, *pairs[index].dims.items()))
    with Worker(Referee, f"cuda:{gpu.ordinal}", seed) as worker:
        for index in order:
            pair = pairs[index]
            if failure := _admit(worker, pair, seed):
                results[index] = PairSamples((), (), failure=failure)
                continue
            try:
                samples, seen = worker.call(_STEP_SECONDS, Referee.race, pair.extra_calls, pair.floors)
            except WorkerLost as error:
                results[index] = PairSamples((), (), failure=f"while both sides were timed: {error}")
                continue
            base, new, cublaslt = (tuple(samples.get(side, ())) for side in (BASE, NEW, CUBLASLT))
            results[index] = PairSamples(base, new, cublaslt)
            readings.append(seen)
    return [results[index] for index in range(len(pairs))], worst_conditions(gpu.name, readings)


def _admit(worker: Worker[Referee], pair: Pair, seed: int) -> str:
    """The first fault, and whose it is. With the last pair freed, the order of loading sets the placement."""
    worker.call(_STEP_SECONDS, Referee.clear)
    for side, plan in [(NEW, pair.new), (BASE, pair.base)][:: -1 if seed % 2 else 1]:
        try:
            fault = worker.call(_STEP_SECONDS, Referee.admit, side, replace(plan, values={}), pair.dims)
        except WorkerLost as error:
            fault = str(error)
        if fault:
            return f"{side}: {fault}"
    return ""
