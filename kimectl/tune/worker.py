"""The worker's half of tuning: verifying and timing one site's candidates."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kimectl.base.errors import CheckError
from kimectl.base.sizes import format_dims
from kimectl.base.targets import TARGETS, Target
from kimectl.families.task import Dims, Task
from kimectl.measure.timing import Replay, Timer, calls_replay, rough_microseconds, shuffled_rounds
from kimectl.passes.pipeline import exact_tasks
from kimectl.plan.launch import Launch
from kimectl.plan.model import Kernel, Plan, Slot
from kimectl.runtime.core.driver import check, cuda
from kimectl.spec.model import Spec
from kimectl.tune.drift import steadied
from kimectl.verify.buffers import GuardedBuffers, restoring
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference, References
from kimectl.verify.tools import DeviceTools


@dataclass(frozen=True)
class TuningContext:
    """A task among its neighbours, since how well two launches overlap depends on both."""

    spec: Spec
    dims: Dims
    kernels: tuple[Kernel, ...]  # of the neighbours and the slots
    slots: tuple[Slot, ...]
    before: tuple[Launch, ...]
    after: tuple[Launch, ...]
    reads: tuple[str, ...]
    tolerances: Mapping[str, float]  # of its outputs
    known: frozenset[str]  # the lines that it does not compute
    microseconds: float  # of it all, roughly
    rotation_bytes: int
    target: Target
    ragged: Dims | None  # other sizes to verify at, for a kernel that may lack a mask for its last tile
    tables: frozenset[str]  # weights of which only a few rows are read
    overwrites: Mapping[str, str]  # each buffer that it updates in place, with the one that has its old value
    scratch: tuple[str, ...]
    apart: float  # the share of the calls that another kernel follows


class TuningWorker:
    def __init__(self, device: str) -> None:
        self._tools = DeviceTools(device)
        self._timer = Timer(self._tools)
        self._references = References(self._tools)
        self._reference: DeviceReference | None = None
        self._subject: object = None  # of the reference
        self._exact: tuple[object, list[Task]] = None, []  # for the last spec and target
        self._open: tuple[TuningContext, list[GuardedBuffers]] | None = None
        self._chain: PlanUnderTest | None = None
        self._replays: dict[int, Replay] = {}

    def prepare(self, spec: Spec, target: Target) -> tuple[str, int]:
        """Does what needs no turn on the GPU. It gives that GPU's name for a worker, and its free bytes."""
        self._exact_tasks(spec, target)
        return f"cuda:{self._tools.gpu.ordinal}", int(check(cuda.cuMemGetInfo())[0])

    def open(self, context: TuningContext) -> None:
        reference = self._reset(context.spec, context.dims, context.target)
        tasks = self._exact_tasks(context.spec, context.target)
        for kernel in context.kernels:
            self._tools.code.add(kernel)
        around = [name for launch in (*context.before, *context.after) for name in launch.buffers]
        names = dict.fromkeys([*context.reads, *context.tolerances, *context.scratch, *around])
        reference.add_scratch(tasks)
        buffer_sets = [
            GuardedBuffers(
                reference,
                names,
                context.rotation_bytes,
                slots=context.slots,
                apart=context.apart,
                tables=context.tables,
            )
        ]
        reference.keep(names)
        if context.ragged:
            ragged = self._references.at(context.spec, context.ragged)
            ragged.add_scratch(tasks)
            buffer_sets.append(GuardedBuffers(ragged, names, 0, slots=context.slots))
        self._tools.stream.synchronize()
        self._open = context, buffer_sets

    def open_chain(
        self, plan: Plan, spec: Spec, dims: Dims, rotation_bytes: int, tables: Collection[str]
    ) -> None:
        """`plan` has the start of one bucket's chain."""
        (program,) = plan.programs
        reference = self._reset(spec, dims, TARGETS[program.arch])
        reference.keep(())
        self._chain = PlanUnderTest(plan, reference, rotation_bytes, tables=tables)
        self._tools.stream.synchronize()

    def admit_chain(self, number: int, kernels: Sequence[Kernel], launches: Sequence[Launch]) -> None:
        """Makes the start of the bucket's chain ready to race. Each launch has been verified alone."""
        tested = self._chain
        assert tested
        for kernel in kernels:
            tested.code.add(kernel)
        if movers := tested.program.movers:
            launches = [movers.inward.launch, replace(launches[0], overlap=False), *launches[1:]]
        length = rough_microseconds(tested.flops, tested.bytes) + 2 * len(launches)
        self._replays[number] = calls_replay(tested.guarded, tested.launching(launches), length)

    def _reset(self, spec: Spec, dims: Dims, target: Target) -> DeviceReference:
        """Drops the last candidates. Their reference stays if it is of the same work."""
        self._open, self._chain, self._replays = None, None, {}
        if not self._reference or (spec.document, dims, target) != self._subject:
            self._reference = None
            self._reference = self._references.at(spec, dims)
            self._subject = spec.document, dims, target
        return self._reference

    def _exact_tasks(self, spec: Spec, target: Target) -> list[Task]:
        if (subject := (spec.document, target)) != self._exact[0]:
            self._exact = subject, exact_tasks(spec, target, skipped={line.name for line in spec.lines})
        return self._exact[1]

    def admit(self, number: int, kernel: Kernel, launch: Launch) -> str:
        """Verifies a candidate. It says what is wrong, or else makes the candidate ready to race."""
        assert self._open
        context, buffer_sets = self._open
        self._tools.code.add(kernel)
        launches = [*(restoring(*pair) for pair in context.overwrites.items()), launch]
        for guarded in buffer_sets:
            guarded.poison(context.scratch)
            verdict = guarded.verify(
                guarded.launching(launches), context.tolerances, context.reads, context.known
            )
            fault = verdict.fault + (
                "" if guarded is buffer_sets[0] else f" at {format_dims(guarded.reference.dims)}"
            )
            if verdict.strayed:
                raise CheckError(fault)  # nothing in this process can be trusted now
            if verdict.fault:
                return fault
        chain = buffer_sets[0].launching([*context.before, *launches, *context.after])
        self._replays[number] = calls_replay(buffer_sets[0], chain, context.microseconds)
        # Here, a fault that shows only in company is still known to be this candidate's.
        self._replays[number].launch()
        self._tools.stream.synchronize()
        return ""

    def race(self, numbers: Sequence[int], rounds: int, milliseconds: float) -> Mapping[int, list[float]]:
        """A sample of each in every round, after one round that only warms the GPU to the work."""
        replays = {number: self._replays[number] for number in numbers}
        order = shuffled_rounds(numbers, rounds + 1)
        times = self._timer.in_order(replays, order, milliseconds)
        return steadied(order[len(numbers) :], times[len(numbers) :])
