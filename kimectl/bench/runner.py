"""The worker's half of `bench`: verify a case, then race it against its peers."""

import datetime
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from kimectl import __version__
from kimectl.bench.accuracy import line_tolerance
from kimectl.bench.cases import LineSteps, describe, split_lines
from kimectl.bench.ceilings import measure_ceilings
from kimectl.bench.extras import joules, latencies
from kimectl.bench.oracle import Oracle
from kimectl.bench.peers.side import Side, first_line
from kimectl.bench.report import CUBLASLT, OURS, Case, Ceilings, Environment, Method, Timing
from kimectl.bench.rig import Enqueue, Rig
from kimectl.bench.sensors import Sensors
from kimectl.bench.station import Station
from kimectl.bench.subject import Subject
from kimectl.bench.timing import Timer, rough_microseconds
from kimectl.errors import CheckError, InputError
from kimectl.families.task import Dims
from kimectl.files import StrPath
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan, Values
from kimectl.runtime.device import Gpu, driver_version
from kimectl.runtime.programs import program_for
from kimectl.runtime.request import find_bucket
from kimectl.spec.check import check_spec
from kimectl.targets import TARGETS

EAGER, COMPILED, UNTUNED = "torch", "torch.compile", "untuned"
UNSCALED = f"{CUBLASLT}, unscaled"


class Peer(Protocol):
    version: str

    def side(self, oracle: Oracle, rotation_bytes: int, apart: bool = False) -> Side | None:
        """None where the library has nothing of the kind. It raises where it tries and fails."""


@dataclass(frozen=True)
class Order:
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
        self.station = Station(device)
        self.timer = Timer(self.station)
        self._peers: dict[str, Peer] = {}
        self._values: dict[StrPath, Mapping[str, Values]] = {}
        self._admitted: tuple[Order, Case, Subject, dict[str, Side]] | None = None

    def environment(self) -> Environment:
        gpu = self.station.gpu
        versions = {OURS: __version__, "driver": driver_version()}
        versions |= {name: peer.version for name, peer in self._peers.items()}
        return Environment(
            gpu.name, gpu.arch, gpu.multiprocessors, versions, datetime.date.today().isoformat()
        )

    def ceilings(self) -> Ceilings:
        return measure_ceilings(self.station)

    def set_up(self, order: Order, rotation_bytes: int) -> Subject:
        return Subject(order.plan, self._oracle(order), rotation_bytes)

    def _oracle(self, order: Order) -> Oracle:
        if order.path and order.path not in self._values:
            self._values = {order.path: read_plan(order.path).values}
        values = self._values[order.path] if order.path else None
        return Oracle(self.station, check_spec(order.plan.spec, order.plan.name), order.dims, values)

    def load(self, peers: Sequence[str]) -> None:
        """Opens the peers' libraries ahead of their first case, which reports any failure."""
        for name in peers:
            with suppress(Exception):
                self._peer(name)

    def rehearse(self, order: Order, lock: StrPath) -> None:
        """Compiles the case's torch.compile peer. Processes that share `lock` measure one at a time."""
        from kimectl.bench.peers.pytorch import autotune_in_turns

        autotune_in_turns(lock)
        self._peer(COMPILED).side(self._oracle(order), 0)

    def admit(self, order: Order) -> Case:
        """Verifies a case, and makes it ready to `race` unless it has a failure. Nothing is timed."""
        self._admitted = None
        rotation_bytes = order.rotation_on(self.station.gpu)
        oracle = self._oracle(order)
        subjects = {name: Subject(plan, oracle, rotation_bytes) for name, plan in order.plans.items()}
        case, sides = describe(order.plan, subjects[OURS], subjects[OURS].bucket.steps), {}
        for name, subject in subjects.items():
            verdict = subject.verify()
            if verdict.fault:
                return replace(case, failure=verdict.fault if name == OURS else f"{name}, {verdict.fault}")
            sides[name] = Side(subject.replay(), verdict.error)
            # Here, a fault that shows only between calls is still known to be ours.
            sides[name].replay.launch()
            self.station.stream.synchronize()
        self._admitted = order, case, subjects[OURS], sides
        return case

    def race(self) -> list[Case]:
        """The case just admitted, beside its peers, and then its lines if they are asked for."""
        assert self._admitted
        (order, case, subject, sides), self._admitted = self._admitted, None
        oracle, notes = subject.rig.oracle, list[str]()
        sides |= self._peer_sides(order, order.peers, oracle, notes, apart=False)
        timings = {each.side: each for each in self._time(order, sides, subject.rig, subject.enqueue)}
        if fault := subject.rig.judge(subject.tolerances).fault:
            return [replace(case, failure=f"after back-to-back calls, {fault}")]
        sides.clear()  # their memory is not needed any more
        lines = self._measure_lines(order, subject) if order.lines else []
        del subject

        rotation_bytes = order.rotation_on(self.station.gpu, apart=True)
        subjects = {
            name: Subject(plan, oracle, rotation_bytes, apart=True) for name, plan in order.plans.items()
        }
        replays = {name: each.replay() for name, each in subjects.items()}
        peers = self._peer_sides(
            order, [name for name in order.peers if name in timings], oracle, notes, apart=True
        )
        replays |= {name: side.replay for name, side in peers.items()}
        for name, samples in self.timer.race_apart(
            replays, order.method.rounds, order.method.sample_ms
        ).items():
            timings[name] = replace(timings[name], apart=tuple(samples))
        if fault := subjects[OURS].rig.judge(subjects[OURS].tolerances).fault:
            return [replace(case, failure=f"after calls apart, {fault}")]
        untuned = timings.pop(UNTUNED, None)
        notes = list(dict.fromkeys(notes))
        return [replace(case, timings=tuple(timings.values()), notes=tuple(notes), untuned=untuned), *lines]

    def _peer_sides(
        self, order: Order, names: Sequence[str], oracle: Oracle, notes: list[str], apart: bool
    ) -> dict[str, Side]:
        """Each peer at its best for this way of timing. `notes` gains what is left out, and why."""
        sides = {}
        for name in names:
            try:
                if side := self._peer(name).side(oracle, order.rotation_on(self.station.gpu, apart), apart):
                    sides[name] = side
                    notes += [f"one of {name}'s spellings is left out: {why}" for why in side.failures]
            except Exception as error:  # a library may raise anything
                notes.append(f"{name} is left out{' apart' if apart else ''}: {first_line(error)}")
                try:
                    self.station.stream.synchronize()
                except CheckError as ruin:
                    raise CheckError(f"the peer {name} failed: {ruin}") from None
        return sides

    def _measure_lines(self, order: Order, subject: Subject) -> list[Case]:
        subject.rig.oracle.add_scratch(TARGETS[program_for(order.plan, self.station.gpu).arch])
        return [self._measure_line(order, subject, line) for line in split_lines(subject.bucket.steps)]

    def _measure_line(self, order: Order, subject: Subject, line: LineSteps) -> Case:
        """A line alone, on the reference's values of the earlier lines."""
        oracle, case = subject.rig.oracle, describe(order.plan, subject, line.steps, line.name)
        if not set(line.buffers) <= oracle.tensors.keys():
            raise InputError(
                f"{order.plan.name}: another version of kimectl cut line '{line.name}' into other launches; "
                f"compile the plan again to use --lines"
            )
        slots = program_for(order.plan, self.station.gpu).slots
        rig = Rig(oracle, line.buffers, order.rotation_on(self.station.gpu), subject.code, slots)
        enqueue = rig.launching([step.launch for step in line.steps])
        verdict = rig.verify(enqueue, {line.name: line_tolerance(oracle.lines[line.name])}, line.inherited)
        if verdict.fault:
            return replace(case, failure=verdict.fault)
        side = Side(rig.replay(enqueue, rough_microseconds(case.flops, case.bytes)), verdict.error)
        return replace(case, timings=self._time(order, {OURS: side}, rig, enqueue))

    def _time(self, order: Order, sides: Mapping[str, Side], rig: Rig, ours: Enqueue) -> tuple[Timing, ...]:
        replays = {name: side.replay for name, side in sides.items()}
        samples = self.timer.race(replays, order.method.rounds, order.method.sample_ms)
        return tuple(
            Timing(
                name,
                tuple(samples[name]),
                side.error,
                latencies(rig, ours, side.replay) if name == OURS else (),
                joules(Sensors(self.station.gpu), self.timer, side.replay) if order.energy else None,
                side.note,
            )
            for name, side in sides.items()
        )

    def _peer(self, name: str) -> Peer:
        if name not in self._peers:
            if name in (CUBLASLT, UNSCALED):
                from kimectl.bench.peers.cublaslt import CublasLtPeer

                self._peers[name] = CublasLtPeer(self.station, bare=name == UNSCALED)
            else:
                from kimectl.bench.peers.pytorch import TorchPeer

                self._peers[name] = TorchPeer(self.station, compiled=name == COMPILED)
        return self._peers[name]
