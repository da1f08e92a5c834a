"""The gate over two Python files of cases.

Each side has a process of its own, so that two versions of one package never meet. Both hold their case on
the GPU, and take short turns on it. While one runs a call, be it to tune or to time, the other waits.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Self

from kimectl.base.errors import InputError
from kimectl.base.processes import WorkerLost
from kimectl.bench.report import case_label
from kimectl.callables.loading import CaseFile, project_of
from kimectl.callables.worker import LOADING_SECONDS, CaseWorker, SizedCase, admit, read_cases
from kimectl.gate import case_steps as steps
from kimectl.gate.matching import case_key, no_match
from kimectl.gate.paired_timing import BASE, NEW, SLICES, block_order
from kimectl.gate.process_pairs import ProcessPairs
from kimectl.gate.sides import Side
from kimectl.gate.timed import LOOKS, PairSamples, StoppingRule, describe, race
from kimectl.gate.verdicts import VANISHED, Check, Judgement, Verdict
from kimectl.measure.sensors import Conditions, worst_conditions
from kimectl.runtime.core.device import find_gpu

_SETTLING_BLOCKS, _BLOCKS = 1, 4
_LEAST_SECONDS = 120.0


@dataclass(frozen=True)
class CasePair:
    """A case of NEW, and BASE's if that has it too."""

    plan: str
    dims: Mapping[str, int]
    base: SizedCase | None
    new: SizedCase
    floor: None = None

    @property
    def kinds(self) -> list[str]:
        return ["time"] if self.base else []


def case_files(base: Side, new: Side, builds: Path) -> dict[str, CaseFile]:
    """Each side's file, which knows the other's project if that is another one."""
    sides = {NEW: new} if base.is_absent else {BASE: base, NEW: new}
    files = {name: CaseFile.at(side.path, side.case) for name, side in sides.items()}
    roots = {name: side.tree or project_of(files[name].path) for name, side in sides.items()}
    for name, file in files.items():
        tree, other = roots[name] or file.tree, roots.get(NEW if name == BASE else BASE)
        files[name] = replace(
            file,
            tree=tree,
            other_tree=other if other != tree else None,
            builds=builds if name == BASE else None,
        )
    return files


class CaseSides:
    """Both sides' processes, and what they show beside times. At least `pairs` pairs will be needed."""

    def __init__(
        self, base: Side, new: Side, measured: Callable[[int, int], None], pairs: int = LOOKS[0]
    ) -> None:
        self.base, self.new, self._measured = base, new, measured
        self._folder = tempfile.TemporaryDirectory(prefix="kimectl-")
        self._files = case_files(base, new, Path(self._folder.name, "extensions"))
        self._pairs = ProcessPairs(self._files, pairs)
        self._sources: dict[str, set[str]] = {BASE: set(), NEW: set()}
        self.outputs: list[Check] = []  # of the cases whose results are not BASE's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pairs.close()
        self._folder.cleanup()

    def load(self) -> None:
        """Imports both sides at once."""
        self._pairs.load()

    def cases(self, side: str) -> list[SizedCase]:
        if side not in self._files:
            return []
        file, process = self._files[side], self._pairs.current[side]
        cases = read_cases(process, file, {}, may_lack=side == BASE and self.base.is_from_git)
        self._sources[side] |= process.call(LOADING_SECONDS, CaseWorker.sources)
        return cases

    def versions(self, name: str) -> object:
        """What tells this change of a case from any other."""
        return [name, self.base.case, *(sorted(self._sources[side]) for side in (BASE, NEW))]

    @property
    def are_alike(self) -> bool:
        return self._sources[BASE] == self._sources[NEW] and self.base.case == self.new.case

    def time(self, pairs: Sequence[CasePair], seed: int) -> tuple[list[PairSamples], Conditions]:
        """In a fresh pair of processes. The first pair also compares the sides' results."""
        gpu, readings = find_gpu(), list[Conditions]()
        device = f"cuda:{gpu.ordinal}"
        cases = {NEW: [pair.new for pair in pairs]}
        if before := [pair.base for pair in pairs if pair.base]:
            cases[BASE] = before
        self._pairs.advance(cases, gpu)
        results = [self._time(pair, seed, device, readings) for pair in pairs]
        self._measured(seed + 1, len(pairs))
        seen, ours = worst_conditions(gpu.name, readings), len(cases) * (len(self._pairs.spares) + 1) - 1
        return results, replace(
            seen, other_processes=seen.other_processes and max(seen.other_processes - ours, 0)
        )

    def _time(self, pair: CasePair, seed: int, device: str, readings: list[Conditions]) -> PairSamples:
        cases = {NEW: pair.new} | ({BASE: pair.base} if pair.base else {})
        seconds = max(_LEAST_SECONDS, *(case.timeout for case in cases.values()))
        processes, side = self._pairs.current, NEW
        order = list(cases)[:: -1 if seed % 2 else 1]  # which sets the placement of their buffers
        try:
            for side in order:
                if fault := admit(processes[side], cases[side], device):
                    return PairSamples((), (), failure=self.base.spell(f"{side}: {fault}"))
                if not seed:
                    self._sources[side] |= processes[side].call(seconds, CaseWorker.sources)
            if not pair.base:
                return PairSamples((), ())
            if not seed:
                path, side = Path(self._folder.name, "results.pt"), BASE
                processes[side].call(seconds, steps.save_results, path)
                side = NEW
                if found := processes[side].call(seconds, steps.compare_results, path):
                    self.outputs.append(Check(pair.plan, pair.dims, "outputs", *found))
                    if found[0] is Verdict.INCOMPARABLE:
                        return PairSamples((), (), failure=found[1])
            # Graphs of one length, whatever work each side declares.
            wanted = [processes[each].call(seconds, steps.rotation) for each in order]
            copies, microseconds = max(each[0] for each in wanted), min(each[1] for each in wanted)
            for side in order:
                processes[side].call(seconds, steps.prepare, copies, microseconds)
            samples, random = {each: list[float]() for each in order}, Random(seed)
            for _ in range(_SETTLING_BLOCKS + _BLOCKS):
                totals = dict.fromkeys(order, 0.0)
                for side in block_order(order, random):
                    totals[side] += processes[side].call(seconds, steps.take_turn) / SLICES
                for each in order:
                    samples[each].append(totals[each])
            readings.append(processes[side].call(seconds, steps.conditions))
            for side in order:
                if fault := processes[side].call(seconds, steps.judge_again):
                    return PairSamples((), (), failure=f"{side}: after back-to-back calls, {fault}")
        except WorkerLost as error:
            return PairSamples((), (), failure=self.base.spell(f"{side}: {error}"))
        return PairSamples(tuple(samples[BASE][_SETTLING_BLOCKS:]), tuple(samples[NEW][_SETTLING_BLOCKS:]))


def judge_cases(
    sides: CaseSides,
    rule: StoppingRule,
    measure: Callable[[Sequence[CasePair], int], tuple[Sequence[PairSamples], Conditions]],
    must_match: bool,
) -> Judgement:
    base, new, checks, notes = sides.base, sides.new, list[Check](), list[str]()
    sides.load()
    after = sides.cases(NEW)
    try:
        before = sides.cases(BASE)
    except InputError as error:
        if not base.is_from_git:
            raise
        before = []
        reason = f"BASE cannot be imported, so NEW was only verified: {base.spell(str(error))}"
        checks.append(Check(new.path.name, {}, "load", Verdict.UNDECIDED, reason))
    if not (before or checks):
        lack = "does not exist" if base.is_absent else "has no such case"
        notes.append(f"{base.spell(str(base.path))} {lack}, so all of NEW is new.")
    # Two cases that were named pair up, under NEW's name.
    old = {case_key(new.case if base.case and new.case else each.name, each.dims): each for each in before}
    pairs = [
        CasePair(each.name, each.dims, old.pop(case_key(each.name, each.dims), None), each) for each in after
    ]
    vanished = [Check(each.name, each.dims, "case", Verdict.VANISHED, VANISHED) for each in old.values()]
    if must_match and not any(pair.base for pair in pairs):
        raise no_match(vanished, [case_label(pair.plan, pair.dims) for pair in pairs])
    timed, conditions = race(pairs, rule, measure)
    compared = {case_key(each.plan, each.dims): each for each in sides.outputs}
    for pair, found in zip(pairs, timed, strict=True):
        outputs = compared.get(case_key(pair.plan, pair.dims))
        checks += [] if outputs and outputs.verdict is Verdict.INCOMPARABLE else found
        checks += [outputs] if outputs else []
    if sides.are_alike:
        notes.append(
            "Both sides ran the same source files. A package that is installed elsewhere serves both."
        )
    return Judgement(
        "timed", rule.margin, (*checks, *vanished), (*describe(conditions), *notes), tuple(conditions)
    )
