"""Buffers on which one side of a measurement is verified and timed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kimectl.base.sizes import ceil_div, round_up
from kimectl.plan import wire
from kimectl.plan.launch import WORKSPACE, WORKSPACE_BYTES, Launch, Pointer
from kimectl.plan.model import Fold, Slot
from kimectl.runtime.core.launch import ModuleTable, enqueue_call
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.runtime.refit import ValuePacker
from kimectl.verify.by_lines import POISON
from kimectl.verify.reference import DeviceReference

Addresses = Mapping[str, int]
# Puts one call in the tools' stream.
Enqueue = Callable[[Addresses], None]

GUARD_BYTES = 64 << 10
MOST_COPIES = 128


RESTORE = "$restore"


def restoring(buffer: str, source: str) -> Launch:
    """Stands for a copy, which gives an update in place the same operand each time that it is repeated."""
    return Launch(RESTORE, (1, 1, 1), (1, 1, 1), (Pointer(buffer), Pointer(source)))


@dataclass(frozen=True)
class CheckResult:
    error: float
    fault: str = ""
    strayed: bool = False  # it wrote where it should not, and may have spoilt more than the guards show


class GuardedBuffers:
    """The reference's tensors in `names`, each between guard bands.

    Inputs, weights, state and folds have enough copies to fill `rotation_bytes`, so that no call finds them
    in L2. `tables`, of which a call reads a few rows, do not rotate. A state's versions share its buffer.
    Weights that have a slot are packed by `code`, which also computes `folds`.
    `extra` gives the sizes of further buffers. A tick follows each of the first timed calls, whose share
    of them all is `apart`.
    """

    def __init__(
        self,
        reference: DeviceReference,
        names: Collection[str],
        rotation_bytes: int,
        code: ModuleTable | None = None,
        slots: Sequence[Slot] = (),
        extra: Mapping[str, int] | None = None,
        folds: Sequence[Fold] = (),
        apart: float = 0,
        tables: Collection[str] = (),
    ) -> None:
        self._versions = versions = reference.spec.graph.versions
        names = list(dict.fromkeys(versions.get(name, name) for name in names))
        self._state = [name for name in names if reference.tensors[name].role == "state"]
        self.reference, self._tools, self._apart = reference, reference.tools, apart
        self._code = code or reference.tools.code
        packed = {slot.weight: slot for slot in slots if slot.weight in names}
        self._sizes = {
            name: packed[name].bytes if name in packed else reference.sizes[name] for name in names
        }
        self._given = [name for name in names if reference.tensors[name].role in ("input", "weight", "fold")]
        self._sizes |= {fold.name: fold.bytes for fold in folds}
        self._given += [fold.name for fold in folds]
        rotating = [name for name in self._given + self._state if name not in tables]
        given_bytes = sum(self._sizes[name] for name in rotating)
        copies = min(MOST_COPIES, ceil_div(rotation_bytes, max(given_bytes, 1)))
        self._period = max(copies, 2) if rotation_bytes and rotating else 1
        self._sizes |= {wire.FLAG: 4, **(extra or {})}
        if reference.spec.cublaslt:
            self._sizes[WORKSPACE] = WORKSPACE_BYTES

        # There is a second copy even when none rotates, to show whether a kernel changed the first.
        places = [(0, name) for name in self._sizes]
        places += [(1, name) for name in self._given + (self._state if self._period > 1 else [])]
        places += [(copy, name) for copy in range(2, self._period) for name in rotating]
        spans = [
            round_up(self._sizes[name], 1024) + (0 if copy else 2 * GUARD_BYTES) for copy, name in places
        ]
        self._memory = DeviceMemory(sum(spans), "the benchmark's buffers")
        self._tools.set_bytes(self._memory.address, POISON, self._memory.bytes)
        self._sets: list[dict[str, int]] = [{}]
        address = self._memory.address
        for (copy, name), span in zip(places, spans, strict=True):
            if copy == len(self._sets):
                self._sets.append(dict(self._sets[0]))
            self._sets[copy][name] = address + (0 if copy else GUARD_BYTES)
            address += span
        for addresses in self._sets:
            addresses |= {
                version: addresses[state] for version, state in versions.items() if state in addresses
            }
        self._load(names, packed, folds)

    def _load(self, names: Collection[str], packed: Mapping[str, Slot], folds: Sequence[Fold]) -> None:
        tools, first = self._tools, self._sets[0]
        sources = {weight: each for weight, each in self.reference.sources.items() if weight.name in packed}
        self._packer = ValuePacker(self._code, packed.values())  # all copies of a weight share its table
        self._packer.write(sources, first, tools.stream.handle)
        self._restore([name for name in names if name not in packed])
        self.launching([fold.launch for fold in folds])(first)
        for addresses in self._sets[1:]:
            for name in self._given + self._state:
                if addresses[name] != first[name]:
                    tools.copy(addresses[name], first[name], self._sizes[name])

    def _restore(self, names: Collection[str]) -> None:
        self.reference.compute(names)
        for name in names:
            self._tools.copy(self._sets[0][name], self.reference.address(name), self.reference.sizes[name])

    def rewind(self, reads: Collection[str] = ()) -> None:
        """Gives each state tensor its version among `reads`, or else the one that a whole call finds."""
        versions = {self._versions[name]: name for name in reads if name in self._versions}
        self._restore([versions.get(name, name) for name in self._state])

    @property
    def rotation(self) -> list[dict[str, int]]:
        """The addresses for successive calls."""
        return self._sets[: self._period]

    def launching(self, launches: Sequence[Launch], dims: Mapping[str, int] | None = None) -> Enqueue:
        """At the reference's sizes, unless others are given."""
        sizes = {**self.reference.all_dims, **(dims or {})}
        launchers = [self._launcher(launch, sizes) for launch in launches]
        return lambda addresses: enqueue_call(launchers, addresses, self._tools.stream.handle)

    def _launcher(self, launch: Launch, sizes: Mapping[str, int]) -> Callable[[Addresses, Any], None]:
        if launch.kernel != RESTORE:
            return self._code.launcher(launch, sizes)
        buffer, source = launch.buffers
        size = min(self._sizes[buffer], self._sizes[source])
        return lambda addresses, stream: self._tools.copy(addresses[buffer], addresses[source], size)

    def poison(self, names: Collection[str]) -> None:
        for name in names:
            self._tools.set_bytes(self._sets[0][name], POISON, self._sizes[name])

    def verify(
        self,
        enqueue: Enqueue,
        tolerances: Mapping[str, float],
        reads: Collection[str] = (),
        known: Collection[str] = (),
    ) -> CheckResult:
        """Runs one call on poisoned outputs, named in `tolerances`.

        A part of a plan is given the reference's values of its `reads`, and computes no `known` line.
        State is not poisoned, but rewound.
        """
        tensors = self.reference.tensors
        written = {tensors[name].memory for name in tolerances}
        computed = [name for name in reads if name not in self._given and tensors[name].memory not in written]
        outputs = [name for name in tolerances if name not in self._versions]

        def attempt(initial: int | None) -> CheckResult:
            self.rewind(reads)
            for name in outputs if initial is not None else ():
                self._tools.set_bytes(self._sets[0][name], initial or 0, self._sizes[name])
            enqueue(self._sets[0])
            return self.judge(tolerances, known)

        self._restore(computed)
        verdict = attempt(POISON)
        if damage := self._damage(computed):
            return CheckResult(verdict.error, damage, strayed=True)
        # It is right on zeros, and a second call spoils that result.
        if verdict.fault and not attempt(0).fault and attempt(None).fault:
            return CheckResult(
                verdict.error, "accumulates into its output: it is right only if that starts as zeros"
            )
        return verdict

    def judge(self, tolerances: Mapping[str, float], known: Collection[str] = ()) -> CheckResult:
        """Compares the outputs as they now are. After timing, this shows a race between overlapping calls."""
        comparisons = self.reference.compare_all(self._sets[0], tolerances, known)
        faults = [f"'{name}' {each.fault}" for name, each in comparisons.items() if each.fault]
        return CheckResult(max((each.error for each in comparisons.values()), default=0.0), "; ".join(faults))

    def _damage(self, computed: Collection[str]) -> str:
        """What a call wrote that it should not have."""
        tools, first, sizes = self._tools, self._sets[0], self._sizes
        guards = [
            (first[name] + offset, 0, GUARD_BYTES) for name in sizes for offset in (-GUARD_BYTES, sizes[name])
        ]
        operands = [(first[name], self._sets[1][name], sizes[name]) for name in self._given]
        operands += [
            (first[name], self.reference.address(name), self.reference.sizes[name]) for name in computed
        ]
        if not tools.differ(guards + operands):
            return ""
        return "writes out of bounds" if tools.differ(guards) else "writes to its inputs"

    def end_call(self, share_before: float = 0) -> None:
        if share_before < self._apart:
            self._tools.tick()
