"""Verifying a case and racing it against its peers, in a worker that a faulty kernel may bring down."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from kimectl import __version__
from kimectl.base.errors import CheckError
from kimectl.base.files import StrPath
from kimectl.base.processes import Worker, WorkerLost
from kimectl.bench.cases import LineSteps, describe, split_lines
from kimectl.bench.peers.side import Implementation, first_line
from kimectl.bench.report import CUBLASLT, OURS, Case, Environment, Report, Timing
from kimectl.callables.loading import CaseFile, LoadedFile, is_python, split_name
from kimectl.families.task import Dims
from kimectl.measure.ceilings import measure_ceilings
from kimectl.measure.extras import joules, latencies
from kimectl.measure.method import Ceilings, Method
from kimectl.measure.sensors import Sensors
from kimectl.measure.timing import Timer, calls_replay, plan_replay, rough_microseconds
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.planner.kernels import Progress
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core.device import Gpu, driver_version, program_for
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import Values
from kimectl.verify.buffers import Enqueue, GuardedBuffers
from kimectl.verify.plan_under_test import PlanUnderTest, verifying_deadline
from kimectl.verify.reference import DeviceReference, References
from kimectl.verify.tolerance import line_tolerance
from kimectl.verify.tools import DeviceTools

EAGER, COMPILED = "torch", "torch.compile"
CASE_SECONDS, COMPILING_SECONDS = 120.0, 900.0


class Peer(Protocol):
    version: str

    def side(
        self, reference: DeviceReference, rotation_bytes: int, apart: bool = False
    ) -> Implementation | None:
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
    peer_file: CaseFile | None = None  # of the peers that are named FILE.py:NAME

    def rotation_on(self, gpu: Gpu, apart: bool = False) -> int:
        buckets = program_for(self.plan, gpu).buckets
        return self.method.rotation_for(
            *buckets[find_bucket(buckets, self.dims)].work(self.dims), apart=apart
        )


class BenchWorker:
    def __init__(self, device: str) -> None:
        self.tools = DeviceTools(device)
        self.timer = Timer(self.tools)
        self._references = References(self.tools)
        self._peers: dict[str, Peer] = {}
        self._peer_file: LoadedFile | None = None
        self._values: dict[StrPath, Mapping[str, Values]] = {}
        self._admitted: tuple[BenchJob, Case, PlanUnderTest, Implementation] | None = None

    def environment(self) -> Environment:
        gpu = self.tools.gpu
        versions = {OURS: __version__, "driver": driver_version()}
        versions |= {name: peer.version for name, peer in self._peers.items()}
        return Environment(
            gpu.name, gpu.arch, gpu.multiprocessors, versions, datetime.date.today().isoformat()
        )

    def ceilings(self) -> Ceilings:
        return measure_ceilings(self.tools)

    def set_up(self, job: BenchJob, rotation_bytes: int) -> PlanUnderTest:
        return PlanUnderTest(job.plan, self.reference(job), rotation_bytes)

    def reference(self, job: BenchJob) -> DeviceReference:
        if job.path and job.path not in self._values:
            self._values = {job.path: read_plan(job.path).values}
        values = self._values[job.path] if job.path else None
        return self._references.at(check_spec(job.plan.spec, job.plan.name), job.dims, values)

    def admit(self, job: BenchJob) -> Case:
        """Verifies a case, and makes it ready to `race` unless it has a failure. Nothing is timed."""
        self._admitted = None
        tested = self.set_up(job, job.rotation_on(self.tools.gpu))
        case, verdict = describe(job.plan, tested, tested.bucket.steps), tested.verify()
        if verdict.strayed:
            self._references.clear()
        if verdict.fault:
            return replace(case, failure=verdict.fault)
        ours = Implementation(plan_replay(tested), verdict.error)
        # Here, a fault that shows only between calls is still known to be ours.
        ours.replay.launch()
        self.tools.stream.synchronize()
        self._admitted = job, case, tested, ours
        return case

    def race(self) -> list[Case]:
        """The case just admitted, beside its peers, and then its lines if they are asked for."""
        assert self._admitted
        (job, case, tested, ours), self._admitted = self._admitted, None
        reference, notes = tested.guarded.reference, list[str]()
        sides = {OURS: ours} | self._peer_sides(job, job.peers, reference, notes, apart=False)
        timings = {each.side: each for each in self._time(job, sides, tested.guarded, tested.enqueue)}
        if fault := tested.judge_again().fault:
            return [replace(case, failure=f"after back-to-back calls, {fault}")]
        del sides, ours  # their memory is not needed any more
        lines = self._measure_lines(job, tested) if job.lines else []
        del tested

        rotation_bytes = job.rotation_on(self.tools.gpu, apart=True)
        tested = PlanUnderTest(job.plan, reference, rotation_bytes, apart=True)
        replays = {OURS: plan_replay(tested)}
        peers = self._peer_sides(
            job, [name for name in job.peers if name in timings], reference, notes, apart=True
        )
        replays |= {name: side.replay for name, side in peers.items()}
        for name, samples in self.timer.race_apart(replays, job.method.rounds, job.method.sample_ms).items():
            timings[name] = replace(timings[name], apart=tuple(samples))
        if fault := tested.judge_again().fault:
            return [replace(case, failure=f"after calls apart, {fault}")]
        notes = list(dict.fromkeys(notes))
        return [replace(case, timings=tuple(timings.values()), notes=tuple(notes)), *lines]

    def _peer_sides(
        self, job: BenchJob, names: Sequence[str], reference: DeviceReference, notes: list[str], apart: bool
    ) -> dict[str, Implementation]:
        """Each peer at its best for this way of timing. `notes` gains what is left out, and why."""
        sides = {}
        for name in names:
            if is_python(name):
                sides[name] = self._function_side(job, name, reference, apart)
                continue
            try:
                if side := self.peer(name).side(reference, job.rotation_on(self.tools.gpu, apart), apart):
                    sides[name] = side
                    notes += [f"one of {name}'s spellings is left out: {why}" for why in side.failures]
            except Exception as error:  # a library may raise anything
                notes.append(f"{name} is left out{' apart' if apart else ''}: {first_line(error)}")
                try:
                    self.tools.stream.synchronize()
                except CheckError as ruin:
                    raise CheckError(f"the peer {name} failed: {ruin}") from None
        return sides

    def _function_side(
        self, job: BenchJob, name: str, reference: DeviceReference, apart: bool
    ) -> Implementation:
        """The user's own function is not left out if it is wrong. It fails the case."""
        from kimectl.bench.peers.function import function_side

        assert job.peer_file
        self._peer_file = self._peer_file or LoadedFile(job.peer_file)
        call, rotation_bytes = (
            self._peer_file.call(split_name(name)[1]),
            job.rotation_on(self.tools.gpu, apart),
        )
        try:
            return function_side(job.peer_file, call, reference, rotation_bytes, apart)
        except CheckError as error:
            raise CheckError(f"the peer {name}: {error}") from None

    def _measure_lines(self, job: BenchJob, tested: PlanUnderTest) -> list[Case]:
        reference = tested.guarded.reference
        versions = reference.spec.graph.last_versions
        lines = split_lines(
            tested.bucket, reference.lines.keys(), tested.program.folds, versions, reference.sizes
        )
        return [self._measure_line(job, tested, line) for line in lines]

    def _measure_line(self, job: BenchJob, tested: PlanUnderTest, line: LineSteps) -> Case:
        """A line alone, on the reference's values of the earlier lines."""
        reference, case = tested.guarded.reference, describe(job.plan, tested, line.steps, line.name)
        rotation_bytes, slots = job.rotation_on(self.tools.gpu), tested.program.slots
        reference.advance(line.known)
        guarded = GuardedBuffers(
            reference, line.tensors, rotation_bytes, tested.code, slots, line.scratch, line.folds
        )
        enqueue = guarded.launching([step.launch for step in line.steps])
        verdict = guarded.verify(
            guarded.launching([step.launch for step in line.prelude + line.steps]),
            {name: line_tolerance(reference.lines[name]) for name in line.stored},
            reads=[
                name
                for name in line.tensors
                if name not in line.stored and reference.tensors[name].role != "state"
            ],
            known=line.known,
        )
        if verdict.fault:
            return replace(case, failure=verdict.fault)
        side = Implementation(
            calls_replay(guarded, enqueue, rough_microseconds(case.flops, case.bytes)), verdict.error
        )
        return replace(case, timings=self._time(job, {OURS: side}, guarded, enqueue))

    def _time(
        self, job: BenchJob, sides: Mapping[str, Implementation], guarded: GuardedBuffers, ours: Enqueue
    ) -> tuple[Timing, ...]:
        replays = {name: side.replay for name, side in sides.items()}
        samples = self.timer.race(replays, job.method.rounds, job.method.sample_ms)
        return tuple(
            Timing(
                name,
                tuple(samples[name]),
                side.error,
                latencies(guarded, ours, side.replay) if name == OURS else (),
                joules(Sensors(self.tools.gpu), self.timer, side.replay) if job.energy else None,
                side.note,
            )
            for name, side in sides.items()
        )

    def peer(self, name: str) -> Peer:
        """A library is imported when it is first needed, which can take many seconds."""
        if name not in self._peers:
            if name == CUBLASLT:
                from kimectl.bench.peers.cublaslt import CublasLtPeer

                self._peers[name] = CublasLtPeer(self.tools)
            else:
                from kimectl.bench.peers.pytorch import TorchPeer

                self._peers[name] = TorchPeer(self.tools, compiled=name == COMPILED)
        return self._peers[name]


Served = TypeVar("Served", bound=BenchWorker)


def failed(name: str, dims: Dims, failure: str) -> Case:
    return Case(name, dims, 0, 0, (), 0, (), failure=failure)


def measure(worker: Worker[Served], job: BenchJob, verifying_seconds: float = CASE_SECONDS) -> list[Case]:
    try:
        case = worker.call(verifying_seconds, BenchWorker.admit, job)
        seconds = COMPILING_SECONDS if COMPILED in job.peers or job.peer_file else CASE_SECONDS
        return [case] if case.failure else worker.call(seconds, BenchWorker.race)
    except WorkerLost as error:
        return [failed(job.plan.name, job.dims, str(error))]


def run_jobs(jobs: Sequence[BenchJob], device: str, progress: Progress | None = None) -> Report:
    cases: list[Case] = []
    with Worker(BenchWorker, device) as worker:
        ceilings = worker.call(CASE_SECONDS, BenchWorker.ceilings)
        for done, job in enumerate(jobs):
            if progress:
                progress("measuring", done, len(jobs))
            cases += measure(worker, job, verifying_deadline(job.plan))
        environment = worker.call(CASE_SECONDS, BenchWorker.environment)
    return Report(environment, jobs[0].method, ceilings, tuple(cases))
