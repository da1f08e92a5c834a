"""The worker's half of `bench`: verify a case, then race it against its peers."""

import datetime
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from kimectl import __version__
from kimectl.base.errors import CheckError, InputError
from kimectl.base.files import StrPath
from kimectl.base.targets import TARGETS
from kimectl.bench.cases import LineSteps, describe, split_lines
from kimectl.bench.peers.side import Side, first_line
from kimectl.bench.report import CUBLASLT, OURS, Case, Ceilings, Environment, Method, Timing
from kimectl.families.task import Dims
from kimectl.measure.ceilings import measure_ceilings
from kimectl.measure.extras import joules, latencies
from kimectl.measure.sensors import Sensors
from kimectl.measure.timing import Timer, rough_microseconds
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan, Values
from kimectl.runtime.core.device import Gpu, driver_version
from kimectl.runtime.core.programs import program_for
from kimectl.runtime.request import find_bucket
from kimectl.spec.check import check_spec
from kimectl.verify.buffers import Enqueue, GuardedBuffers
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tolerance import line_tolerance
from kimectl.verify.tools import DeviceTools

EAGER, COMPILED, UNTUNED = "torch", "torch.compile", "untuned"
UNSCALED = f"{CUBLASLT}, unscaled"


class Peer(Protocol):
    version: str

    def side(self, reference: DeviceReference, rotation_bytes: int, apart: bool = False) -> Side | None:
        """None where the library has nothing of the kind. It raises where it tries and fails."""


@dataclass(frozen=True)
class BenchJob:
    """One case. `plan` is stripped, for the journey; `path` is a file with its weights, if it has them."""

    plan: Plan
    dims: Dims
    path: StrPath | None = None
    peers: tuple[str, ...] = (CUBLASLT,)
    method: Method = field(default_factory=Method)
    lines: bool = False
    energy: bool = False
    untuned: Plan | None = None  # of the same spec, to time in the same race

    @property
    def plans(self) -> dict[str, Plan]:
        """Our sides of the race."""
        return {OURS: self.plan} | ({UNTUNED: self.untuned} if self.untuned else {})

    def rotation_on(self, gpu: Gpu, apart: bool = False) -> int:
        buckets = program_for(self.plan, gpu).buckets
        return self.method.rotation_for(
            *buckets[find_bucket(buckets, self.dims)].work(self.dims), apart=apart
        )


class Runner:
    def __init__(self, device: str) -> None:
        self.tools = DeviceTools(device)
        self.timer = Timer(self.tools)
        self._peers: dict[str, Peer] = {}
        self._values: dict[StrPath, Mapping[str, Values]] = {}
        self._admitted: tuple[BenchJob, Case, PlanUnderTest, dict[str, Side]] | None = None

    def environment(self) -> Environment:
        gpu = self.tools.gpu
        versions = {OURS: __version__, "driver": driver_version()}
        versions |= {name: peer.version for name, peer in self._peers.items()}
        return Environment(
            gpu.name, gpu.arch, gpu.multiprocessors, versions, datetime.date.today().isoformat()
        )

    def ceilings(self) -> Ceilings:
        return measure_ceilings(self.tools)

    def set_up(self, order: BenchJob, rotation_bytes: int) -> PlanUnderTest:
        return PlanUnderTest(order.plan, self._reference(order), rotation_bytes)

    def _reference(self, order: BenchJob) -> DeviceReference:
        if order.path and order.path not in self._values:
            self._values = {order.path: read_plan(order.path).values}
        values = self._values[order.path] if order.path else None
        return DeviceReference(self.tools, check_spec(order.plan.spec, order.plan.name), order.dims, values)

    def load(self, peers: Sequence[str]) -> None:
        """Opens the peers' libraries ahead of their first case, which reports any failure."""
        for name in peers:
            with suppress(Exception):
                self._peer(name)

    def rehearse(self, order: BenchJob, lock: StrPath) -> None:
        """Compiles the case's torch.compile peer. Processes that share `lock` measure one at a time."""
        from kimectl.bench.peers.pytorch import autotune_in_turns

        autotune_in_turns(lock)
        self._peer(COMPILED).side(self._reference(order), 0)

    def admit(self, order: BenchJob) -> Case:
        """Verifies a case, and makes it ready to `race` unless it has a failure. Nothing is timed."""
        self._admitted = None
        rotation_bytes = order.rotation_on(self.tools.gpu)
        reference = self._reference(order)
        tested_plans = {
            name: PlanUnderTest(plan, reference, rotation_bytes) for name, plan in order.plans.items()
        }
        case, sides = describe(order.plan, tested_plans[OURS], tested_plans[OURS].bucket.steps), {}
        for name, tested in tested_plans.items():
            verdict = tested.verify()
            if verdict.fault:
                return replace(case, failure=verdict.fault if name == OURS else f"{name}, {verdict.fault}")
            sides[name] = Side(tested.replay(), verdict.error)
            # Here, a fault that shows only between calls is still known to be ours.
            sides[name].replay.launch()
            self.tools.stream.synchronize()
        self._admitted = order, case, tested_plans[OURS], sides
        return case

    def race(self) -> list[Case]:
        """The case just admitted, beside its peers, and then its lines if they are asked for."""
        assert self._admitted
        (order, case, tested, sides), self._admitted = self._admitted, None
        reference, notes = tested.guarded.reference, list[str]()
        sides |= self._peer_sides(order, order.peers, reference, notes, apart=False)
        timings = {each.side: each for each in self._time(order, sides, tested.guarded, tested.enqueue)}
        if fault := tested.guarded.judge(tested.tolerances).fault:
            return [replace(case, failure=f"after back-to-back calls, {fault}")]
        sides.clear()  # their memory is not needed any more
        lines = self._measure_lines(order, tested) if order.lines else []
        del tested

        rotation_bytes = order.rotation_on(self.tools.gpu, apart=True)
        tested_plans = {
            name: PlanUnderTest(plan, reference, rotation_bytes, apart=True)
            for name, plan in order.plans.items()
        }
        replays = {name: each.replay() for name, each in tested_plans.items()}
        peers = self._peer_sides(
            order, [name for name in order.peers if name in timings], reference, notes, apart=True
        )
        replays |= {name: side.replay for name, side in peers.items()}
        for name, samples in self.timer.race_apart(
            replays, order.method.rounds, order.method.sample_ms
        ).items():
            timings[name] = replace(timings[name], apart=tuple(samples))
        if fault := tested_plans[OURS].guarded.judge(tested_plans[OURS].tolerances).fault:
            return [replace(case, failure=f"after calls apart, {fault}")]
        untuned = timings.pop(UNTUNED, None)
        notes = list(dict.fromkeys(notes))
        return [replace(case, timings=tuple(timings.values()), notes=tuple(notes), untuned=untuned), *lines]

    def _peer_sides(
        self, order: BenchJob, names: Sequence[str], reference: DeviceReference, notes: list[str], apart: bool
    ) -> dict[str, Side]:
        """Each peer at its best for this way of timing. `notes` gains what is left out, and why."""
        sides = {}
        for name in names:
            try:
                if side := self._peer(name).side(reference, order.rotation_on(self.tools.gpu, apart), apart):
                    sides[name] = side
                    notes += [f"one of {name}'s spellings is left out: {why}" for why in side.failures]
            except Exception as error:  # a library may raise anything
                notes.append(f"{name} is left out{' apart' if apart else ''}: {first_line(error)}")
                try:
                    self.tools.stream.synchronize()
                except CheckError as ruin:
                    raise CheckError(f"the peer {name} failed: {ruin}") from None
        return sides

    def _measure_lines(self, order: BenchJob, tested: PlanUnderTest) -> list[Case]:
        tested.guarded.reference.add_scratch(TARGETS[program_for(order.plan, self.tools.gpu).arch])
        return [self._measure_line(order, tested, line) for line in split_lines(tested.bucket.steps)]

    def _measure_line(self, order: BenchJob, tested: PlanUnderTest, line: LineSteps) -> Case:
        """A line alone, on the reference's values of the earlier lines."""
        reference, case = tested.guarded.reference, describe(order.plan, tested, line.steps, line.name)
        if not set(line.buffers) <= reference.tensors.keys():
            raise InputError(
                f"{order.plan.name}: another version of kimectl cut line '{line.name}' into other launches; "
                f"compile the plan again to use --lines"
            )
        slots = program_for(order.plan, self.tools.gpu).slots
        guarded = GuardedBuffers(
            reference, line.buffers, order.rotation_on(self.tools.gpu), tested.code, slots
        )
        enqueue = guarded.launching([step.launch for step in line.steps])
        verdict = guarded.verify(
            enqueue, {line.name: line_tolerance(reference.lines[line.name])}, line.inherited
        )
        if verdict.fault:
            return replace(case, failure=verdict.fault)
        side = Side(guarded.replay(enqueue, rough_microseconds(case.flops, case.bytes)), verdict.error)
        return replace(case, timings=self._time(order, {OURS: side}, guarded, enqueue))

    def _time(
        self, order: BenchJob, sides: Mapping[str, Side], guarded: GuardedBuffers, ours: Enqueue
    ) -> tuple[Timing, ...]:
        replays = {name: side.replay for name, side in sides.items()}
        samples = self.timer.race(replays, order.method.rounds, order.method.sample_ms)
        return tuple(
            Timing(
                name,
                tuple(samples[name]),
                side.error,
                latencies(guarded, ours, side.replay) if name == OURS else (),
                joules(Sensors(self.tools.gpu), self.timer, side.replay) if order.energy else None,
                side.note,
            )
            for name, side in sides.items()
        )

    def _peer(self, name: str) -> Peer:
        if name not in self._peers:
            if name in (CUBLASLT, UNSCALED):
                from kimectl.bench.peers.cublaslt import CublasLtPeer

                self._peers[name] = CublasLtPeer(self.tools, bare=name == UNSCALED)
            else:
                from kimectl.bench.peers.pytorch import TorchPeer

                self._peers[name] = TorchPeer(self.tools, compiled=name == COMPILED)
        return self._peers[name]
