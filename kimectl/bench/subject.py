"""One bucket of a plan, set up on a rig exactly as the runtime would run it."""

from kimectl.bench.accuracy import output_tolerance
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

    def __init__(self, plan: Plan, oracle: Oracle, rotation_bytes: int) -> None:
        gpu, spec = oracle.station.gpu, oracle.spec
        program = program_for(plan, gpu)
        self.bucket = program.buckets[find_bucket(program.buckets, oracle.dims)]
        steps = self.bucket.steps
        used = {step.launch.kernel for step in steps} | {slot.pack.kernel for slot in program.slots}
        used |= {fold.launch.kernel for fold in program.folds}
        self.kernels = {kernel.name: kernel for kernel in program.kernels if kernel.name in used}
        self.flops, self.bytes = self.bucket.work(oracle.dims)
        self.tolerances = {output.name: output_tolerance(spec, output.name) for output in spec.outputs}
        self.names = [
            *(each.name for each in plan.inputs),
            *(each.name for each in plan.weights),
            *self.tolerances,
        ]
        self.code = Code(gpu, self.kernels.values())
        extra = {_ARENA: self.bucket.arena_bytes, _SCRATCH: self.bucket.scratch_bytes}
        self.rig = Rig(oracle, self.names, rotation_bytes, self.code, program.slots, extra, program.folds)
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
        return self.rig.verify(self.enqueue, self.tolerances)

    def replay(self) -> Replay:
        return self.rig.replay(self.enqueue, self.microseconds)
