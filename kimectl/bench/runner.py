"""The worker's half of `bench`: verify a case, then race it against its peers."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from kimectl import __version__
from kimectl.bench.ceilings import measure_ceilings
from kimectl.bench.oracle import Oracle
from kimectl.bench.peers.side import Side
from kimectl.bench.report import CUBLASLT, OURS, Case, Ceilings, Environment, Method, Timing
from kimectl.bench.station import Station
from kimectl.bench.subject import Subject
from kimectl.bench.timing import Timer
from kimectl.families.task import Dims
from kimectl.files import StrPath
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan, Values
from kimectl.runtime.device import driver_version
from kimectl.spec.check import check_spec

EAGER, COMPILED = "torch", "torch.compile"


class Peer(Protocol):
    version: str

    def side(self, oracle: Oracle, rotation_bytes: int) -> Side | None: ...


@dataclass(frozen=True)
class Order:
    """One case. `plan` is stripped, for the journey; `path` is a file with its weights, if it has them."""

    plan: Plan
    dims: Dims
    path: StrPath | None = None
    peers: tuple[str, ...] = (CUBLASLT,)
    method: Method = field(default_factory=Method)


class Runner:
    def __init__(self, device: str) -> None:
        self.station = Station(device)
        self._timer = Timer(self.station)
        self._peers: dict[str, Peer] = {}
        self._values: dict[StrPath, Mapping[str, Values]] = {}

    def environment(self) -> Environment:
        gpu = self.station.gpu
        versions = {OURS: __version__, "driver": driver_version()}
        versions |= {name: peer.version for name, peer in self._peers.items()}
        return Environment(
            gpu.name, gpu.arch, gpu.multiprocessors, versions, datetime.date.today().isoformat()
        )

    def ceilings(self) -> Ceilings:
        return measure_ceilings(self.station)

    def measure(self, order: Order) -> list[Case]:
        plan, method = order.plan, order.method
        if order.path and order.path not in self._values:
            self._values = {order.path: read_plan(order.path).values}
        values = self._values[order.path] if order.path else None
        oracle = Oracle(self.station, check_spec(plan.spec, plan.name), order.dims, values)
        rotation_bytes = method.rotation_bytes if method.cache == "cold" else 0
        subject = Subject(plan, oracle, rotation_bytes)
        steps = subject.bucket.steps
        spills = sum(subject.kernels[step.launch.kernel].spill_bytes for step in steps)
        choices = tuple(step.choice for step in steps)
        case = Case(plan.name, order.dims, subject.flops, subject.bytes, choices, spills, ())
        verdict = subject.verify()
        if verdict.fault:
            return [replace(case, failure=verdict.fault)]
        sides = {OURS: Side(subject.replay(), verdict.error)}
        sides |= {
            name: side for name in order.peers if (side := self._peer(name).side(oracle, rotation_bytes))
        }
        samples = self._timer.race(
            {name: side.replay for name, side in sides.items()}, method.rounds, method.sample_ms
        )
        timings = [
            Timing(name, tuple(samples[name]), side.error, note=side.note) for name, side in sides.items()
        ]
        return [replace(case, timings=tuple(timings))]

    def _peer(self, name: str) -> Peer:
        if name not in self._peers:
            if name == CUBLASLT:
                from kimectl.bench.peers.cublaslt import CublasLtPeer

                self._peers[name] = CublasLtPeer(self.station)
            else:
                from kimectl.bench.peers.pytorch import TorchPeer

                self._peers[name] = TorchPeer(self.station, compiled=name == COMPILED)
        return self._peers[name]
