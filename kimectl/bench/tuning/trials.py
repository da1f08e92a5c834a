"""The worker's half of tuning: verifying and timing one site's candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kimectl.bench.oracle import Oracle
from kimectl.bench.rig import Rig
from kimectl.bench.station import Station
from kimectl.bench.timing import Replay, Timer
from kimectl.bench.tuning.drift import shuffled_rounds, steadied
from kimectl.errors import CheckError
from kimectl.families.task import Dims
from kimectl.plan.model import Kernel, Slot
from kimectl.plan.recipes import Launch
from kimectl.sizes import format_dims
from kimectl.spec.model import Spec
from kimectl.targets import Target


@dataclass(frozen=True)
class Setting:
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


class Trials:
    def __init__(self, device: str) -> None:
        self._station = Station(device)
        self._timer = Timer(self._station)
        self._oracle: Oracle | None = None
        self._subject: object = None  # of the oracle
        self._open: tuple[Setting, list[Rig]] | None = None
        self._replays: dict[int, Replay] = {}

    def open(self, setting: Setting) -> None:
        self._open, self._replays = None, {}
        if (subject := (setting.spec.document, setting.dims, setting.target)) != self._subject:
            self._oracle = self._subject = None
            self._oracle = self._oracle_at(setting, setting.dims)
            self._subject = subject
        assert self._oracle
        for kernel in setting.kernels:
            self._station.code.add(kernel)
        around = [name for launch in (*setting.before, *setting.after) for name in launch.buffers]
        names = dict.fromkeys([*setting.reads, setting.output, *around])
        rigs = [Rig(self._oracle, names, setting.rotation_bytes, slots=setting.slots)]
        if setting.ragged:
            rigs.append(Rig(self._oracle_at(setting, setting.ragged), names, 0, slots=setting.slots))
        self._open = setting, rigs

    def _oracle_at(self, setting: Setting, dims: Dims) -> Oracle:
        oracle = Oracle(self._station, setting.spec, dims)
        oracle.add_scratch(setting.target)
        return oracle

    def admit(self, number: int, kernel: Kernel, launch: Launch) -> str:
        """Verifies a candidate. It says what is wrong, or else makes the candidate ready to race."""
        assert self._open
        setting, rigs = self._open
        self._station.code.add(kernel)
        for rig in rigs:
            verdict = rig.verify(rig.launching([launch]), {setting.output: setting.tolerance}, setting.reads)
            fault = verdict.fault + ("" if rig is rigs[0] else f" at {format_dims(rig.oracle.dims)}")
            if verdict.strayed:
                raise CheckError(fault)  # nothing in this process can be trusted now
            if verdict.fault:
                return fault
        chain = rigs[0].launching([*setting.before, launch, *setting.after])
        self._replays[number] = rigs[0].replay(chain, setting.microseconds)
        # Here, a fault that shows only in company is still known to be this candidate's.
        self._replays[number].launch()
        self._station.stream.synchronize()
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
