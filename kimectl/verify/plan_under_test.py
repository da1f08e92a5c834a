"""One bucket of a plan, set up in guarded buffers exactly as the runtime would run it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from kimectl.plan import wire
from kimectl.plan.launch import Launch
from kimectl.plan.model import Plan
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core.binding import buffer_addresses, fixed_addresses
from kimectl.runtime.core.device import program_for
from kimectl.runtime.core.fixed import FixedGraph
from kimectl.runtime.core.launch import ModuleTable
from kimectl.verify.buffers import Addresses, CheckResult, Enqueue, GuardedBuffers
from kimectl.verify.by_lines import BoundBucket, first_wrong_line
from kimectl.verify.live import judged_lines, repeats_itself
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tolerance import line_tolerance

_ARENA, _SCRATCH = "$arena", "$scratch"
_SECONDS = 120.0


def verifying_deadline(plan: Plan) -> float:
    """In seconds. A large model's weights take long to quantise, and its lines to compute in f64."""
    return _SECONDS * (1 + sum(each.rows * each.columns for each in plan.weights) / 1e9)


class PlanUnderTest:
    """The reference is of the plan's own spec, and gives the sizes."""

    def __init__(
        self,
        plan: Plan,
        reference: DeviceReference,
        rotation_bytes: int,
        apart: bool = False,
        tables: Collection[str] = (),
    ) -> None:
        gpu, spec = reference.tools.gpu, reference.spec
        self.program = program = program_for(plan, gpu)
        self.bucket = program.buckets[find_bucket(program.buckets, reference.dims)]
        steps = program.call_steps(self.bucket)
        used = {step.launch.kernel for step in steps} | {slot.pack.kernel for slot in program.slots}
        used |= {fold.launch.kernel for fold in program.folds}
        self.kernels = {kernel.name: kernel for kernel in program.kernels if kernel.name in used}
        self.flops, self.bytes = self.bucket.work(reference.dims)
        self.tolerances = {name: line_tolerance(reference.lines[name]) for name in judged_lines(spec.graph)}
        names = [each.name for each in plan.inputs + plan.state] + [each.name for each in plan.weights]
        self.code = ModuleTable(gpu, self.kernels.values(), reference.state_dims)
        extra = {each.name: reference.sizes[each.name] for each in plan.outputs}
        extra |= {_ARENA: self.bucket.arena_bytes, _SCRATCH: self.bucket.scratch_bytes}
        self.guarded = GuardedBuffers(
            reference, names, rotation_bytes, self.code, program.slots, extra, program.folds, apart, tables
        )
        self._buffers = buffer_addresses(
            self.bucket, self.guarded.rotation[0][_ARENA], self.guarded.rotation[0][_SCRATCH]
        )
        self._fixed = fixed_addresses(self.bucket, self.guarded.rotation[0][_ARENA])
        self._callers = [each.name for each in (*plan.inputs, *plan.outputs)] if program.movers else []
        self.enqueue = self.launching([step.launch for step in steps])

    def launching(self, launches: Sequence[Launch]) -> Enqueue:
        """The start of a call: these stand for the first of the program's `call_steps`."""
        guarded, moves = self.guarded, bool(self.program.movers)
        parts = [
            guarded.launching(launches[:1]),
            guarded.launching(launches[1:], self.bucket.dims if moves else None),
        ]
        return partial(_enqueue, parts, self._buffers | self._fixed, self._callers)

    def fixed_calls(self) -> list[Callable[[], None]]:
        """With movers, a call on each set of the rotation, made just as the runtime makes it."""
        assert self.program.movers
        stream, dims = self.guarded.reference.tools.stream.handle, self.guarded.reference.dims
        calls: list[Callable[[], None]] = []
        for rotated in self.guarded.rotation:
            addresses = rotated | self._buffers | self._fixed
            graph = FixedGraph(self.code, self.program.movers, self.bucket, addresses)
            words = (*(dims[name] for name in self.bucket.dims), *(rotated[name] for name in self._callers))
            calls.append(partial(graph.bound(words).launch, stream))
        return calls

    def verify(self) -> CheckResult:
        """The whole call, and then each line on the reference's inputs, where no error can hide or spread."""
        whole = self.guarded.verify(self.enqueue, self.tolerances)
        if whole.strayed or len(self.guarded.reference.lines) == 1:
            return whole
        return replace(whole, fault=self._wrong_line() or whole.fault)

    def judge_again(self) -> CheckResult:
        """After timing. If the calls have moved the state on, one more runs from its start."""
        reference = self.guarded.reference
        if repeats_itself(reference.spec.graph):
            verdict = self.guarded.judge(self.tolerances)
        else:
            verdict = self.guarded.verify(self.enqueue, self.tolerances)
        reference.keep(())
        return verdict

    def _wrong_line(self) -> str:
        reference, addresses = self.guarded.reference, self.guarded.rotation[0] | self._buffers
        tools = reference.tools
        bound = BoundBucket(self.bucket, self.code, reference.all_dims, addresses, tools.stream)

        def check(name: str, known: Collection[str]) -> str:
            reference.advance(known)
            address = bound.address(reference.lines[name].output)
            fault = reference.compare(name, address, line_tolerance(reference.lines[name]), known).fault
            tools.copy(address, reference.address(name), reference.sizes[name])
            return fault

        self.guarded.rewind()
        wrong = first_wrong_line(bound, reference.spec.graph, check)
        reference.keep(())
        return wrong


def _enqueue(parts: Sequence[Enqueue], own: Addresses, callers: Sequence[str], rotated: Addresses) -> None:
    addresses = {**rotated, **own, **{wire.given(name): rotated[name] for name in callers}}
    for part in parts:
        part(addresses)
