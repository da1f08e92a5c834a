"""The worker's half of a duel: verify each side, then time them in turns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from random import Random

from kimectl.base.errors import MachineError
from kimectl.bench.peers.cublaslt import CublasLtPeer
from kimectl.bench.report import CUBLASLT
from kimectl.families.task import Dims
from kimectl.gate.interleave import SLICES, block_order, laps, slice_calls
from kimectl.measure.method import Method
from kimectl.measure.sensors import Conditions, Sensors
from kimectl.measure.timing import Replay, Timer, graph_replay
from kimectl.plan.model import Plan
from kimectl.spec.check import check_spec
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools

BASE, NEW = "BASE", "NEW"
Samples = dict[str, list[float]]

_SLICE_MICROSECONDS, _SLICE_CALLS = 400, 32
# Calls this long can reach the power limit. Their clocks wander, so they are timed for longer.
_HEAVY_MICROSECONDS = 50
_LIGHT_MILLISECONDS, _HEAVY_MILLISECONDS, _SETTLING_MILLISECONDS = 30, 100, 200
_LEAST_BLOCKS = 3


class Referee:
    def __init__(self, device: str, seed: int) -> None:
        self._tools, self._random = DeviceTools(device), Random(seed)
        self._sensors = Sensors(self._tools.gpu)
        self._oracles: list[DeviceReference] = []
        self._subjects: dict[str, PlanUnderTest] = {}
        self._timer = Timer(self._tools)
        self._cublaslt: CublasLtPeer | None = None
        self._settled_heavy: bool | None = None

    def clear(self) -> None:
        """Frees the last pair."""
        self._subjects = {}

    def admit(self, side: str, plan: Plan, dims: Dims) -> str:
        """Loads a side onto buffers of its own, and says what is wrong with it, if anything."""
        self._subjects[side] = PlanUnderTest(plan, self._reference(plan, dims), Method().rotation_bytes)
        return self._subjects[side].verify().fault

    def _reference(self, plan: Plan, dims: Dims) -> DeviceReference:
        spec = check_spec(plan.spec, plan.name)
        if kept := [
            each for each in self._oracles if (each.spec.document, each.dims) == (spec.document, dims)
        ]:
            return kept[0]
        self._oracles = [tested.guarded.reference for tested in self._subjects.values()]
        self._oracles.append(DeviceReference(self._tools, spec, dims))
        return self._oracles[-1]

    def race(self, extra_calls: float, floors: bool) -> tuple[Samples, Conditions]:
        """Microseconds a counted call, for each side and block, and the GPU's state meanwhile."""
        least = max(
            max(len(each.guarded.rotation), min(_SLICE_CALLS, int(_SLICE_MICROSECONDS / each.microseconds)))
            for each in self._subjects.values()
        )
        counted, handicapped = slice_calls(least, extra_calls)
        sides = {
            side: self._slices(tested, counted, handicapped if side == NEW else [counted] * SLICES)
            for side, tested in self._subjects.items()
        }
        if floors:
            self._cublaslt = self._cublaslt or CublasLtPeer(self._tools)
            with suppress(MachineError):  # the gate reports a floor that has no samples
                if peer := self._cublaslt.side(
                    self._subjects[NEW].guarded.reference, Method().rotation_bytes
                ):
                    sides[CUBLASLT] = [peer.replay] * SLICES

        first = self._sample(sides, 1)
        milliseconds = sum(first[side][0] * slices[0].calls for side, slices in sides.items()) * SLICES / 1e3
        heavy = first[NEW][0] >= _HEAVY_MICROSECONDS
        if heavy != self._settled_heavy:
            self._sample(sides, max(1, round(_SETTLING_MILLISECONDS / milliseconds)))
            self._settled_heavy = heavy
        budget = _HEAVY_MILLISECONDS if heavy else _LIGHT_MILLISECONDS
        blocks, seen = max(_LEAST_BLOCKS, round(budget / milliseconds) - 1), list[Conditions]()
        return self._sample(sides, blocks, lambda: seen.append(self._sensors.conditions())), seen[0]

    def _slices(self, tested: PlanUnderTest, counted: int, lengths: Sequence[int]) -> list[Replay]:
        rotation = tested.guarded.rotation

        def replay(length: int) -> Replay:
            def enqueue() -> None:
                for place in laps(length, len(rotation)):
                    tested.enqueue(rotation[place])

            return graph_replay(self._tools, enqueue, counted)

        replays = {length: replay(length) for length in set(lengths)}
        return [replays[length] for length in lengths]

    def _sample(
        self, sides: Mapping[str, Sequence[Replay]], blocks: int, meanwhile: Callable[[], None] = lambda: None
    ) -> Samples:
        """`meanwhile` is called while the GPU is still at work."""
        turns = [(block, *turn) for block in range(blocks) for turn in block_order(list(sides), self._random)]
        for slices in sides.values():  # untimed, so that no side starts cold
            slices[-1].launch()
        times = self._timer.series([(sides[side][index], 1) for _, side, index in turns], meanwhile)
        samples = {side: [0.0] * blocks for side in sides}
        for (block, side, _), microseconds in zip(turns, times, strict=True):
            samples[side][block] += microseconds / SLICES
        return samples
