"""Pairs of plans, verified and then timed in turns, in one fresh process.

A block, which gives one sample of a side, is `SLICES` graphs with the other sides' graphs between them.
Under a power limit the clocks drift by more in a block than the gate's margin, and slices share that drift.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

from kimectl.base.errors import MachineError
from kimectl.base.processes import Worker, WorkerLost
from kimectl.base.sizes import ceil_div
from kimectl.bench.peers.cublaslt import CublasLtPeer
from kimectl.bench.report import CUBLASLT
from kimectl.families.task import Dims
from kimectl.gate.timed import Comparison, PairSamples
from kimectl.measure.method import Method
from kimectl.measure.sensors import Conditions, Sensors, worst_conditions
from kimectl.measure.timing import Replay, Timer, graph_replay, rough_microseconds
from kimectl.plan.model import Plan
from kimectl.runtime.core.device import find_gpu
from kimectl.spec.check import check_spec
from kimectl.verify.plan_under_test import PlanUnderTest, verifying_deadline
from kimectl.verify.reference import DeviceReference, References
from kimectl.verify.tools import DeviceTools

BASE, NEW = "BASE", "NEW"
Samples = dict[str, list[float]]
SLICES = 10

_SLICE_MICROSECONDS, _SLICE_CALLS = 400, 32
# Calls this long can reach the power limit. Their clocks wander, so they are timed for longer.
_HEAVY_MICROSECONDS = 50
_LIGHT_MILLISECONDS, _HEAVY_MILLISECONDS, _SETTLING_MILLISECONDS = 30, 100, 200
_LEAST_BLOCKS = 3
_STEP_SECONDS = 120.0


def laps(calls: int, period: int) -> list[int]:
    """Each call's place in a rotation. The laps are of one length, since a short one would be found in L2."""
    return [place for length in _even_parts(calls, ceil_div(calls, period)) for place in range(length)]


def block_order(sides: Sequence[str], random: Random) -> list[str]:
    """The turns of one block of each side: in random order and back, which cancels a steady drift."""
    turns = (random.sample(sides, len(sides)) for _ in range(SLICES // 2))
    return [side for turn in turns for side in (*turn, *reversed(turn))]


def _even_parts(total: int, parts: int) -> list[int]:
    return [total * (index + 1) // parts - total * index // parts for index in range(parts)]


class PairedTimingWorker:
    def __init__(self, device: str, seed: int) -> None:
        self._tools, self._random = DeviceTools(device), Random(seed)
        self._sensors = Sensors(self._tools.gpu)
        self._references: list[DeviceReference] = []
        self._maker = References(self._tools)
        self._plans: dict[str, PlanUnderTest] = {}
        self._timer = Timer(self._tools)
        self._cublaslt: CublasLtPeer | None = None
        self._settled_heavy: bool | None = None

    def clear(self) -> None:
        """Frees the last pair."""
        self._plans = {}

    def admit(self, side: str, plan: Plan, dims: Dims) -> str:
        """Loads a side onto buffers of its own, and says what is wrong with it, if anything."""
        self._plans[side] = PlanUnderTest(plan, self._reference(plan, dims), Method().rotation_bytes)
        return self._plans[side].verify().fault

    def _reference(self, plan: Plan, dims: Dims) -> DeviceReference:
        spec = check_spec(plan.spec, plan.name)
        if kept := [
            each for each in self._references if (each.spec.document, each.dims) == (spec.document, dims)
        ]:
            return kept[0]
        self._references = [tested.guarded.reference for tested in self._plans.values()]
        self._references.append(self._maker.at(spec, dims))
        return self._references[-1]

    def race(self, with_cublaslt: bool) -> tuple[Samples, Conditions]:
        """Microseconds a call, for each side and block, and the GPU's state meanwhile."""
        calls = max(
            max(
                len(each.guarded.rotation),
                min(_SLICE_CALLS, int(_SLICE_MICROSECONDS / rough_microseconds(each.flops, each.bytes))),
            )
            for each in self._plans.values()
        )
        sides = {side: self._slice(tested, calls) for side, tested in self._plans.items()}
        if with_cublaslt:
            self._cublaslt = self._cublaslt or CublasLtPeer(self._tools)
            with suppress(MachineError):  # the gate reports a floor that has no samples
                if peer := self._cublaslt.side(self._plans[NEW].guarded.reference, Method().rotation_bytes):
                    sides[CUBLASLT] = peer.replay

        first = self._sample(sides, 1)
        milliseconds = sum(first[side][0] * each.calls for side, each in sides.items()) * SLICES / 1e3
        heavy = first[NEW][0] >= _HEAVY_MICROSECONDS
        if heavy != self._settled_heavy:
            self._sample(sides, max(1, round(_SETTLING_MILLISECONDS / milliseconds)))
            self._settled_heavy = heavy
        budget = _HEAVY_MILLISECONDS if heavy else _LIGHT_MILLISECONDS
        blocks, seen = max(_LEAST_BLOCKS, round(budget / milliseconds) - 1), list[Conditions]()
        return self._sample(sides, blocks, lambda: seen.append(self._sensors.conditions())), seen[0]

    def _slice(self, tested: PlanUnderTest, calls: int) -> Replay:
        rotation = tested.guarded.rotation

        def enqueue() -> None:
            for place in laps(calls, len(rotation)):
                tested.enqueue(rotation[place])

        return graph_replay(self._tools, enqueue, calls)

    def _sample(
        self, sides: Mapping[str, Replay], blocks: int, meanwhile: Callable[[], None] = lambda: None
    ) -> Samples:
        """`meanwhile` is called while the GPU is still at work."""
        turns = [(block, side) for block in range(blocks) for side in block_order(list(sides), self._random)]
        for each in sides.values():  # untimed, so that no side starts cold
            each.launch()
        times = self._timer.series([(sides[side], 1) for _, side in turns], meanwhile)
        samples = {side: [0.0] * blocks for side in sides}
        for (block, side), microseconds in zip(turns, times, strict=True):
            samples[side][block] += microseconds / SLICES
        return samples


def time_pairs(pairs: Sequence[Comparison], seed: int) -> tuple[list[PairSamples], Conditions]:
    """Both sides run on seeded random weights, and a pair with no BASE has NEW on both.

    An even seed loads NEW first, and an odd one BASE. After a fault, the other pairs get a new process.
    """
    gpu = find_gpu()
    results: dict[int, PairSamples] = {}
    readings = []
    # Pairs of one spec and size run together, and share their reference.
    order = sorted(range(len(pairs)), key=lambda index: (pairs[index].new.name, *pairs[index].dims.items()))
    with Worker(PairedTimingWorker, f"cuda:{gpu.ordinal}", seed) as worker:
        for index in order:
            pair = pairs[index]
            if failure := _admit(worker, pair, seed):
                results[index] = PairSamples((), (), failure=failure)
                continue
            try:
                samples, seen = worker.call(_STEP_SECONDS, PairedTimingWorker.race, pair.floor is not None)
            except WorkerLost as error:
                results[index] = PairSamples((), (), failure=f"while both sides were timed: {error}")
                continue
            base, new, cublaslt = (tuple(samples.get(side, ())) for side in (BASE, NEW, CUBLASLT))
            results[index] = PairSamples(base, new, cublaslt)
            readings.append(seen)
    return [results[index] for index in range(len(pairs))], worst_conditions(gpu.name, readings)


def _admit(worker: Worker[PairedTimingWorker], pair: Comparison, seed: int) -> str:
    """The first fault, and whose it is. With the last pair freed, the order of loading sets the placement."""
    worker.call(_STEP_SECONDS, PairedTimingWorker.clear)
    sides = [(NEW, pair.new), (BASE, pair.base or pair.new)]
    for side, plan in reversed(sides) if seed % 2 else sides:
        try:
            fault = worker.call(
                verifying_deadline(plan), PairedTimingWorker.admit, side, replace(plan, values={}), pair.dims
            )
        except WorkerLost as error:
            fault = str(error)
        if fault:
            return f"{side}: {fault}"
    return ""
