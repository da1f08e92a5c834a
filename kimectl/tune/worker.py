"""The worker's half of tuning: verifying and timing one site's candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kimectl.base.errors import CheckError
from kimectl.base.sizes import format_dims
from kimectl.base.targets import Target
from kimectl.families.task import Dims
from kimectl.measure.timing import Replay, Timer, calls_replay
from kimectl.plan.launch import Launch
from kimectl.plan.model import Kernel, Slot
from kimectl.spec.model import Spec
from kimectl.tune.drift import shuffled_rounds, steadied
from kimectl.verify.buffers import GuardedBuffers
from kimectl.verify.reference import DeviceReference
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


class TuningWorker:
    def __init__(self, device: str) -> None:
        self._tools = DeviceTools(device)
        self._timer = Timer(self._tools)
        self._reference: DeviceReference | None = None
        self._subject: object = None  # of the reference
        self._open: tuple[TuningContext, list[GuardedBuffers]] | None = None
        self._replays: dict[int, Replay] = {}

    def open(self, context: TuningContext) -> None:
        self._open, self._replays = None, {}
        if (subject := (context.spec.document, context.dims, context.target)) != self._subject:
            self._reference = self._subject = None
            self._reference = self._reference_at(context, context.dims)
            self._subject = subject
        assert self._reference
        for kernel in context.kernels:
            self._tools.code.add(kernel)
        around = [name for launch in (*context.before, *context.after) for name in launch.buffers]
        names = dict.fromkeys([*context.reads, *context.tolerances, *around])
        buffer_sets = [GuardedBuffers(self._reference, names, context.rotation_bytes, slots=context.slots)]
        if context.ragged:
            buffer_sets.append(
                GuardedBuffers(self._reference_at(context, context.ragged), names, 0, slots=context.slots)
            )
        self._open = context, buffer_sets

    def _reference_at(self, context: TuningContext, dims: Dims) -> DeviceReference:
        reference = DeviceReference(self._tools, context.spec, dims)
        reference.add_scratch(context.target)
        return reference

    def admit(self, number: int, kernel: Kernel, launch: Launch) -> str:
        """Verifies a candidate. It says what is wrong, or else makes the candidate ready to race."""
        assert self._open
        context, buffer_sets = self._open
        self._tools.code.add(kernel)
        for guarded in buffer_sets:
            verdict = guarded.verify(
                guarded.launching([launch]), context.tolerances, context.reads, context.known
            )
            fault = verdict.fault + (
                "" if guarded is buffer_sets[0] else f" at {format_dims(guarded.reference.dims)}"
            )
            if verdict.strayed:
                raise CheckError(fault)  # nothing in this process can be trusted now
            if verdict.fault:
                return fault
        chain = buffer_sets[0].launching([*context.before, launch, *context.after])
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
