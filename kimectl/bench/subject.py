"""One bucket of a plan, set up on a rig exactly as the runtime would run it."""

from dataclasses import replace

from kimectl.bench.accuracy import line_tolerance
from kimectl.bench.by_lines import BoundBucket
from kimectl.bench.oracle import Oracle
from kimectl.bench.rig import Addresses, Rig, Verdict
from kimectl.bench.timing import Replay, rough_microseconds
from kimectl.plan.model import Plan
from kimectl.runtime.binding import buffer_addresses
from kimectl.runtime.launch import Code
from kimectl.runtime.programs import program_for
from kimectl.runtime.request import find_bucket

_ARENA, _SCRATCH = "$arena", "$scratch"


class Subject:
    """The oracle is of the plan's own spec, and gives the sizes."""

    def __init__(self, plan: Plan, oracle: Oracle, rotation_bytes: int, apart: bool = False) -> None:
        gpu, spec = oracle.station.gpu, oracle.spec
        program = program_for(plan, gpu)
        self.bucket = program.buckets[find_bucket(program.buckets, oracle.dims)]
        steps = self.bucket.steps
        used = {step.launch.kernel for step in steps} | {slot.pack.kernel for slot in program.slots}
        used |= {fold.launch.kernel for fold in program.folds}
        self.kernels = {kernel.name: kernel for kernel in program.kernels if kernel.name in used}
        self.flops, self.bytes = self.bucket.work(oracle.dims)
        self.tolerances = {output.name: line_tolerance(oracle.lines[output.name]) for output in spec.outputs}
        self.names = [
            *(each.name for each in plan.inputs),
            *(each.name for each in plan.weights),
            *self.tolerances,
        ]
        self.code = Code(gpu, self.kernels.values())
        extra = {_ARENA: self.bucket.arena_bytes, _SCRATCH: self.bucket.scratch_bytes}
        self.rig = Rig(
            oracle, self.names, rotation_bytes, self.code, program.slots, extra, program.folds, apart
        )
        self._buffers = buffer_addresses(
            self.bucket, self.rig.rotation[0][_ARENA], self.rig.rotation[0][_SCRATCH]
        )
        self._launch_all = self.rig.launching([step.launch for step in steps])

    @property
    def microseconds(self) -> float:
        """A rough guess at a call's length."""
        return rough_microseconds(self.flops, self.bytes)

    def addresses(self, rotated: Addresses) -> Addresses:
        """All that its launches need, given one set of the rig's rotation."""
        return {**rotated, **self._buffers}

    def enqueue(self, rotated: Addresses) -> None:
        self._launch_all(self.addresses(rotated))

    def verify(self) -> Verdict:
        """The whole call, and then each line on the reference's inputs, where no error can hide or spread."""
        whole = self.rig.verify(self.enqueue, self.tolerances)
        if whole.strayed or len(self.rig.oracle.lines) == 1:
            return whole
        return replace(whole, fault=self._wrong_line() or whole.fault)

    def _wrong_line(self) -> str:
        oracle, addresses = self.rig.oracle, self.addresses(self.rig.rotation[0])
        station = oracle.station
        bound = BoundBucket(self.bucket, self.code, oracle.dims, addresses, station.stream)
        for name, line in oracle.lines.items():
            fault = bound.run_line(line.tensor)
            if fault := fault or oracle.compare(name, addresses[name], line_tolerance(line)).fault:
                return f"line '{name}' {fault}"
            station.copy(addresses[name], oracle.addresses[name], oracle.sizes[name])
        return ""

    def replay(self) -> Replay:
        return self.rig.replay(self.enqueue, self.microseconds)
