"""Whether NEW's spec gives the outputs that BASE's does, on the CPU reference and in bounded time.

Two specs of the same form need no arithmetic. Others are run whole on the same random tensors. Where that
would take too long, only the lines that differ are run, on random values for those that the sides share.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import evaluate, format_dims, resolve
from kimectl.base.tensors import Tensor, Weight
from kimectl.gate.matching import Pairing
from kimectl.gate.maths import Dims, Given, Part, exact_graph, identities, identity, is_wide
from kimectl.gate.verdicts import Check, Verdict
from kimectl.ir.ops.python import WithoutCode
from kimectl.ir.ops.sequences import AttentionOptions
from kimectl.spec.check import check_spec
from kimectl.spec.model import Spec
from kimectl.verify.samples import Distribution, distributions
from kimectl.verify.tolerance import compare_arrays

Declared = TypeVar("Declared", Tensor, Weight)

# By `Part.seconds`: for one plan, for one run of both sides, and for a run that only tries larger sizes.
PLAN_SECONDS, _RUN_SECONDS, _LARGER_SECONDS = 30.0, 20.0, 2.0
_SMALL_SIZE, _CACHE_PAGES = 4, 64
# An output may move by its own rounding, within these bounds.
_LEAST_ERROR, _MOST_ERROR = 1e-6, DType.BF16.roundoff
# Random values lose what is known of a line, such as its sign. So a difference is tried from further back.
_STEPS_BACK = 2
# A difference that has spread to this many lines is not followed further.
_MOST_OPEN_LINES = 4


def compare_results(matches: Sequence[Pairing]) -> list[Check]:
    """A check for each plan whose maths is spelled otherwise than BASE's."""
    largest = {match.plan: match for match in sorted(matches, key=_volume) if match.base}
    checks = []
    for name, match in largest.items():
        assert match.base
        if match.base.spec == match.new.spec:
            continue
        try:
            # Plain copies hold no Python reference, so comparing never runs either side's code.
            base, new = (check_spec(dict(plan.spec), plan.name) for plan in (match.base, match.new))
            found = compare_specs(base, new, match.dims, PLAN_SECONDS)
        except WithoutCode:
            found = (
                Verdict.UNDECIDED,
                "the maths differs at or near a Python reference, which this check never runs",
            )
        except InputError as error:
            found = Verdict.UNDECIDED, f"the reference cannot run both sides: {error}"
        if found:
            checks.append(Check(name, {}, "outputs", *found))
    return checks


def _volume(match: Pairing) -> int:
    return math.prod(match.dims.values())


def compare_specs(base: Spec, new: Spec, dims: Dims, seconds: float) -> tuple[Verdict, str] | None:
    """At sizes up to `dims`. None if they have the same form."""
    return _Comparison(base, new, dims, seconds).judge()


def _pairs(base: Sequence[Declared], new: Sequence[Declared], dims: Dims) -> dict[str, Declared]:
    """BASE's tensor for each of NEW's: one of its form, by its name in a checkpoint, its name, or order."""
    keys: list[Callable[[Declared], object]] = [
        lambda each: each.source if isinstance(each, Weight) else each.name,
        lambda each: each.name,
        lambda each: None,
    ]
    found: dict[str, Declared] = {}
    for key in keys:
        taken, free = set(found.values()), dict[object, list[Declared]]()
        for each in (each for each in base if each not in taken):
            free.setdefault((key(each), each.dtype, resolve(each.shape, dims)), []).append(each)
        for each in (each for each in new if each.name not in found):
            if candidates := free.get((key(each), each.dtype, resolve(each.shape, dims))):
                found[each.name] = candidates.pop(0)
    return found


def _given(base: Spec, new: Spec, dims: Dims) -> tuple[dict[str, Given], dict[str, Given]]:
    """Each side's inputs, state and weights. Those that pair up are drawn alike."""
    before, after = (
        {
            each.name: Given(
                f"{side} {each.name}", Tensor(each.name, each.shape, each.dtype), drawn[each.name]
            )
            for tensors in (spec.inputs, spec.state, spec.weights)
            for each in tensors
        }
        for side, spec, drawn in (("base", base, distributions(base)), ("new", new, distributions(new)))
    )
    for name, old in (_pairs(base.inputs, new.inputs, dims) | _pairs(base.state, new.state, dims)).items():
        after[name] = before[old.name]
    weights = {each.name: each for each in new.weights}
    for name, was in _pairs(base.weights, new.weights, dims).items():
        now = weights[name]
        flipped = (was.source, was.stored_shape) == (
            now.source,
            now.stored_shape,
        ) and was.transpose != now.transpose
        after[name] = replace(before[was.name], transposed=flipped)
        if was.quantization != now.quantization:
            before[was.name] = replace(before[was.name], quantization=was.quantization)
            after[name] = replace(after[name], quantization=now.quantization)
    return before, after


def _sizes(specs: Sequence[Spec], largest: Dims) -> list[Dims]:
    """Sizes that both sides accept, each about twice the one before, up to `largest`."""
    ladder = [largest]
    while max(ladder[0].values(), default=0) > _SMALL_SIZE:
        ladder.insert(0, {name: max(size // 2, min(size, 2)) for name, size in ladder[0].items()})
    conditions = [each.holds for spec in specs for each in spec.conditions]
    loaded = {name: size for spec in specs for name, size in spec.state_dims.items()}
    return [
        dims for dims in ladder[:-1] if all(evaluate(each, {**loaded, **dims}) for each in conditions)
    ] + [largest]


class _Side:
    def __init__(self, spec: Spec, given: Mapping[str, Given]) -> None:
        self.graph, self.given = exact_graph(spec), given
        self.lines = {line.name: line for line in self.graph.definitions}
        self.dtypes = {line.name: line.output.dtype for line in spec.lines}
        self.known = identities(self.lines.values(), {name: each.identity for name, each in given.items()})

    @property
    def windows(self) -> list[tuple[int | None, int | None]]:
        """How far each attention looks, which only a long enough sample can show."""
        options = (node.options for line in self.lines.values() for node in line.value.walk())
        return sorted(
            {(each.left, each.right) for each in options if isinstance(each, AttentionOptions)}, key=str
        )

    def part(self, names: Collection[str], shared: Collection[str]) -> Part:
        """What computes these lines. It starts from random values for lines whose identity is `shared`."""
        cuts = {
            name
            for name, line in self.lines.items()
            if self.known[name] in shared and is_wide(line.output.dtype) and not line.output.updates
        }
        lines = self.graph.behind(names, cuts)
        computed, given = {line.name for line in lines}, {}
        for name in (name for line in lines for name in line.reads if name not in computed):
            if name in self.given:
                given[name] = self.given[name]
            elif drawn := next(
                (each for each in self.given.values() if each.identity == self.known[name]), None
            ):
                given[name] = drawn  # the line only renames it
            else:
                shape = self.lines[name].output.shape
                given[name] = Given(self.known[name], Tensor(name, shape, DType.F32), Distribution())
        return Part(lines, given)


@dataclass(frozen=True)
class _Outcome:
    rung: int  # among the sizes: where a difference showed, or else the largest that was run
    name: str  # NEW's line that differs most
    error: float
    differs: bool


class _Comparison:
    def __init__(self, base: Spec, new: Spec, dims: Dims, seconds: float) -> None:
        loaded = base.state_dims.items() | new.state_dims.items()
        self._loaded = {name: min(size, _CACHE_PAGES) for name, size in sorted(loaded)}
        largest = {**self._loaded, **dims}
        self._base, self._new = map(_Side, (base, new), _given(base, new, largest))
        self._sizes, self._seconds = _sizes((base, new), dims), seconds
        self._remembered: dict[object, _Outcome | None] = {}
        self._settled: set[str] = set()  # the identities of lines that were run and found equal
        # BASE's line for each of NEW's that a caller can see.
        self._results = {name: old.name for name, old in _pairs(base.outputs, new.outputs, largest).items()}
        before, after = base.graph.last_versions, new.graph.last_versions
        state = {old.name: name for name, old in _pairs(base.state, new.state, largest).items()}
        self._results |= {
            after[name]: before[old] for old, name in state.items() if old in before and name in after
        }
        self._lone_updates = [old for old in before if state.get(old) not in after]
        self._lone_updates += sorted(after.keys() - {state.get(old) for old in before})

    def judge(self) -> tuple[Verdict, str] | None:
        if self._lone_updates:
            name, *others = self._lone_updates
            if name in others:
                return Verdict.CHANGED, f"the state {name} has another shape or dtype than BASE's"
            return Verdict.CHANGED, f"only one side updates the state {name}"
        if not (unlike := self._unlike()):
            return None
        old = set(self._base.known.values())
        first = next(
            (line.line for name, line in self._new.lines.items() if self._new.known[name] not in old), ""
        )
        whole = self._run(unlike, shared=())
        if whole and whole.differs:
            origin = f"; the change starts at line {first}" if first not in ("", whole.name) else ""
            return Verdict.CHANGED, f"{self._difference(whole)}{origin}"
        cleared = whole.rung if whole else -1
        if cleared < len(self._sizes) - 1 and (suspect := self._by_lines(cleared)):
            return Verdict.CHANGED, f"{self._difference(suspect)}, on random values of the lines before it"
        if self._base.windows != self._new.windows:
            return Verdict.UNDECIDED, "an attention's window differs, past the length of the samples"
        if not self._unlike():
            return (
                Verdict.PASS,
                "the same outputs: each rewritten line agrees with BASE's, to within rounding",
            )
        if whole:
            return (
                Verdict.PASS,
                f"the same outputs, with a relative error of {whole.error:.1g}{self._at(whole)}",
            )
        return Verdict.UNDECIDED, (
            f"{next(iter(self._unlike()))} is computed otherwise, and the lines that differ are too large "
            "for the CPU reference, or not finite on its samples"
        )

    def _unlike(self) -> dict[str, str]:
        return {
            name: old for name, old in self._results.items() if self._new.known[name] != self._base.known[old]
        }

    def _at(self, outcome: _Outcome) -> str:
        return f" at {format_dims(dims)}" if (dims := self._sizes[outcome.rung]) else ""

    def _difference(self, outcome: _Outcome) -> str:
        amount = (
            f"by {outcome.error * 100:.3g}%"
            if math.isfinite(outcome.error)
            else "in where it is zero or finite"
        )
        return f"{outcome.name} differs from BASE's {amount}{self._at(outcome)}"

    def _by_lines(self, cleared: int) -> _Outcome | None:
        """Gives NEW's lines that have BASE's values BASE's identities, and returns the first that differs.

        A later line may undo a difference. Up to the rung `cleared`, the outputs are known to agree.
        """
        base, new = self._base, self._new
        old, suspects = set(base.known.values()), dict[str, _Outcome]()
        shared = old.intersection(new.known[name] for name in new.given)
        for name, line in new.lines.items():
            new.known[name] = identity(line, new.known)
            was = self._results.get(name, name)
            is_pair = was in base.dtypes and base.lines[was].output.shape == line.output.shape
            if (
                is_pair
                and new.known[name] != base.known[was]
                and (name in self._results or new.known[name] not in old)
            ):
                open_lines = [
                    suspects[each.name] for each in new.part([name], shared).lines if each.name in suspects
                ]
                if len(open_lines) >= _MOST_OPEN_LINES:
                    break
                outcome = self._run_line(name, was, shared, 0 if open_lines else _STEPS_BACK)
                if not outcome:
                    break
                if not outcome.differs and all(each.rung <= outcome.rung for each in open_lines):
                    new.known[name] = base.known[was]
                    self._settled.add(base.known[was])
                elif outcome.differs and outcome.rung > cleared:
                    suspects[name] = replace(outcome, name=name)
            if new.known[name] in old:
                shared.add(new.known[name])
        remaining = new.part(self._unlike(), shared).lines
        return next((suspects[line.name] for line in remaining if line.name in suspects), None)

    def _run_line(self, name: str, was: str, shared: Collection[str], steps_back: int) -> _Outcome | None:
        parts = self._base.part([was], shared), self._new.part([name], shared)
        starts = dict.fromkeys(each.seed for part in parts for each in part.given.values())
        # The rounds of a repeated block differ alike, and one stands for them all.
        numbers, key = {seed: str(number) for number, seed in enumerate(starts)}, list[object]()
        for part in parts:
            labels = {
                buffer: repr(replace(each, seed=numbers[each.seed], tensor=replace(each.tensor, name="")))
                for buffer, each in part.given.items()
            }
            key.append(identities(part.lines, labels)[part.lines[-1].name])
        if (same_work := (*key, self._new.dtypes[name])) not in self._remembered:
            self._remembered[same_work] = self._run({name: was}, shared)
        outcome = self._remembered[same_work]
        if (
            steps_back
            and (not outcome or outcome.differs)
            and (cuts := (starts.keys() & shared) - self._settled)
        ):
            return self._run_line(name, was, set(shared) - cuts, steps_back - 1) or outcome
        return outcome

    def _run(self, pairs: Mapping[str, str], shared: Collection[str]) -> _Outcome | None:
        """At the smallest sizes, and if they agree there, at the largest that time allows."""
        before, after = self._base.part([*pairs.values()], shared), self._new.part([*pairs], shared)
        sizes = [{**self._loaded, **dims} for dims in self._sizes]
        costs = [before.seconds(dims) + after.seconds(dims) for dims in sizes]
        larger = [rung for rung, cost in enumerate(costs) if rung and cost <= _LARGER_SECONDS + costs[0]]
        outcome = None
        for rung in (0, *larger[-1:]):
            if costs[rung] > min(_RUN_SECONDS, self._seconds) or (outcome and outcome.differs):
                break
            self._seconds -= costs[rung]
            was, now = before.values([*pairs.values()], sizes[rung]), after.values([*pairs], sizes[rung])
            found = [self._compare(rung, name, was[old], now[name]) for name, old in pairs.items()]
            judged = [each for each in found if each]
            if len(judged) == len(found) or any(each.differs for each in judged):
                outcome = max(judged, key=lambda each: (each.differs, each.error))
        return outcome

    def _compare(self, rung: int, name: str, was: Array, now: Array) -> _Outcome | None:
        """None if there is no finite value to go by."""
        was, now, dtype = was.astype(np.float64), now.astype(np.float64), self._new.dtypes[name]
        finite = np.isfinite(was)
        if was.shape != now.shape or not np.array_equal(was[~finite], now[~finite], equal_nan=True):
            return _Outcome(rung, name, math.inf, True)
        if was.size and not finite.any():
            return None
        allowed = min(max(dtype.roundoff, _LEAST_ERROR), _MOST_ERROR) if dtype.is_float else 0
        found = compare_arrays(now[finite], was[finite], allowed)
        return _Outcome(rung, name, math.inf if found.not_finite else found.error, bool(found.fault))
