"""The worker's half of tuning: verifying and timing one site's candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kimectl.base.errors import CheckError
from kimectl.base.sizes import format_dims
from kimectl.base.targets import Target
from kimectl.families.task import Dims
from kimectl.measure.timing import Replay, Timer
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
    output: str
    tolerance: float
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

    def open(self, setting: TuningContext) -> None:
        self._open, self._replays = None, {}
        if (subject := (setting.spec.document, setting.dims, setting.target)) != self._subject:
            self._reference = self._subject = None
            self._reference = self._reference_at(setting, setting.dims)
            self._subject = subject
        assert self._reference
        for kernel in setting.kernels:
            self._tools.code.add(kernel)
        around = [name for launch in (*setting.before, *setting.after) for name in launch.buffers]
        names = dict.fromkeys([*setting.reads, setting.output, *around])
        buffer_sets = [GuardedBuffers(self._reference, names, setting.rotation_bytes, slots=setting.slots)]
        if setting.ragged:
            buffer_sets.append(
                GuardedBuffers(self._reference_at(setting, setting.ragged), names, 0, slots=setting.slots)
            )
        self._open = setting, buffer_sets

    def _reference_at(self, setting: TuningContext, dims: Dims) -> DeviceReference:
        reference = DeviceReference(self._tools, setting.spec, dims)
        reference.add_scratch(setting.target)
        return reference

    def admit(self, number: int, kernel: Kernel, launch: Launch) -> str:
        """Verifies a candidate. It says what is wrong, or else makes the candidate ready to race."""
        assert self._open
        setting, buffer_sets = self._open
        self._tools.code.add(kernel)
        for guarded in buffer_sets:
            verdict = guarded.verify(
                guarded.launching([launch]), {setting.output: setting.tolerance}, setting.reads
            )
            fault = verdict.fault + (
                "" if guarded is buffer_sets[0] else f" at {format_dims(guarded.reference.dims)}"
            )
            if verdict.strayed:
                raise CheckError(fault)  # nothing in this process can be trusted now
            if verdict.fault:
                return fault
        chain = buffer_sets[0].launching([*setting.before, launch, *setting.after])
        self._replays[number] = buffer_sets[0].replay(chain, setting.microseconds)
        # Here, a fault that shows only in company is still known to be this candidate's.
        self._replays[number].launch()
        self._tools.stream.synchronize()
        return ""

    def race(self, numbers: Sequence[int], rounds: int, milliseconds: float) -> Mapping[int, list[float]]:
        """A sample of each in every round, after one round that only warms the GPU to the work."""
        replays = {number: self._replays[number] for number in numbers}
        repeats = {
            number: self._timer.repeats(replay, milliseconds) if milliseconds else 1
            for number, replay in replays.items()
        }
        order = shuffled_rounds(numbers, rounds + 1)
        times = self._timer.series([(replays[number], repeats[number]) for number in order])
        return steadied(order[len(numbers) :], times[len(numbers) :])
