"""The search: the cost model's best candidates, the leaders' siblings and variants, and a longer final."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from kimectl.base.errors import CheckError, InputError
from kimectl.base.processes import Worker
from kimectl.base.sizes import evaluate, resolve
from kimectl.families.table import Choice
from kimectl.measure.method import Method
from kimectl.measure.timing import ranking, rough_microseconds
from kimectl.planner.assemble import weight_slots
from kimectl.planner.kernels import Built, Progress
from kimectl.planner.selection import Selection, Site
from kimectl.tune.candidates import CandidatePool
from kimectl.tune.worker import TuningContext, TuningWorker
from kimectl.verify.tolerance import line_tolerance, tolerance

Item = TypeVar("Item")

_CANDIDATES = 24
_OF_ONE_TILE = 2  # so that one error of the model, or one leader's variants, cannot fill a list
_LEADERS, _FINALISTS = 3, 4
_ROUNDS = 4
_SIBLINGS = 2  # further configurations of each leader's tile
# With more arithmetic than this a task is limited by power, and its neighbours no longer matter.
_LONG_MICROSECONDS = 150
# A choice in a lock file gives way only to one that wins every round of the final, and by this much.
_CONFIRMED_GAIN = 0.01


def _tile(choice: Choice) -> tuple[object, ...]:
    return (choice.family, *map(choice.settings.get, ("tile_m", "tile_n", "pingpong", "resident")))


def _spread(ranked: Iterable[Item], tile_of: Callable[[Item], tuple[object, ...]]) -> list[Item]:
    """Without those past the first few of each tile, in families that have tiles."""
    tiles: Counter[tuple[object, ...]] = Counter()
    kept = []
    for each in ranked:
        tiles[tile := tile_of(each)] += 1
        if tiles[tile] <= _OF_ONE_TILE or tile[1] is None:
            kept.append(each)
    return kept


def shortlist(ranked: Sequence[Choice]) -> list[Choice]:
    """All of a user's candidates and of the library's, and the best of ours."""
    if ranked[0].family == "user":
        return list(ranked)
    library = [choice for choice in ranked if choice.family == "cublaslt"]
    return _spread((choice for choice in ranked if choice not in library), _tile)[:_CANDIDATES] + library


def _microseconds(site: Site) -> float:
    return rough_microseconds(*resolve((site.task.flops, site.task.bytes), site.dims))


def _is_long(site: Site) -> bool:
    return rough_microseconds(evaluate(site.task.flops, site.dims), 0) > _LONG_MICROSECONDS


def context_for(selection: Selection, site: Site) -> TuningContext:
    chain = next(chain for chain in selection.chains if chain[0].bucket == site.bucket)
    index = chain.index(site)
    # A short chain runs in a loop as a whole. A user's kernel is no neighbour: it may be unsound.
    reach = 0 if _is_long(site) else 2 if len(chain) <= 3 else 1
    before, after = (
        [each for each in part if not each.task.kernel]
        for part in (chain[max(0, index - reach) : index], chain[index + 1 : index + 1 + reach])
    )
    task = site.task
    slots, packers = weight_slots(
        selection, {name for each in (*before, site, *after) for name in each.task.reads}
    )
    lines = {line.name: line for line in selection.spec.lines}
    # A user's kernel is checked against its whole reference, which may round on the way.
    tolerances = {
        part.name: tolerance(part.value.reference or part.value, part.output.dtype) for part in task.parts
    }
    # A line's reference does not come from the scratch values that its last launch is given.
    for name in tolerances.keys() & lines:
        tolerances[name] = max(tolerances[name], line_tolerance(lines[name]))
    return TuningContext(
        selection.spec,
        site.dims,
        (*packers, *(selection.built[each].kernel for each in (*before, *after))),
        slots,
        tuple(selection.step(each).launch for each in before),
        tuple(selection.step(each).launch for each in after),
        task.reads,
        tolerances,
        frozenset(lines.keys() - {*task.fused, *task.writes}),
        sum(map(_microseconds, (*before, site, *after))),
        Method().rotation_for(*resolve((task.flops, task.bytes), site.dims)),
        selection.target,
        {name: max(size - 1, 1) for name, size in site.dims.items()} if task.kernel else None,
    )


class Tuner:
    def __init__(
        self, worker: Worker[TuningWorker], warn: Callable[[str], None], progress: Progress | None = None
    ) -> None:
        self._worker, self._warn, self._progress = worker, warn, progress

    def tune(self, selection: Selection, sites: Sequence[Site]) -> Iterator[Site]:
        """Gives each site its fastest sound choice, and yields it. In doubt, a tuned choice stays."""
        wanted = [(site, choice) for site in sites for choice in shortlist(selection.ranked(site))]
        compiled: dict[Site, list[tuple[Choice, Built | InputError]]] = {site: [] for site in sites}
        for (site, choice), built in zip(wanted, selection.build(wanted, self._progress), strict=True):
            if site.task.kernel or not (
                isinstance(built, Built) and built.spill_penalty > selection.built[site].spill_penalty
            ):
                compiled[site].append((choice, built))
        for done, site in enumerate(sites):
            if self._progress:
                self._progress("tuning", done, len(sites))
            selection.choose(site, *self._search(selection, site, compiled[site]), tuned=True)
            yield site
        if self._progress:
            self._progress("tuning", len(sites), len(sites))

    def _search(
        self, selection: Selection, site: Site, compiled: Sequence[tuple[Choice, Built | InputError]]
    ) -> tuple[Choice, Built]:
        faults = []

        def reject(choice: Choice, fault: str) -> None:
            faults.append(f"{choice}: {fault}")
            self._warn(f"{site}: rejected {faults[-1]}")

        pool = CandidatePool(self._worker, context_for(selection, site), reject)
        present = pool.enter(selection.choices[site], selection.step(site))
        incumbent = [present] if present is not None and site in selection.tuned else []
        for choice, built in compiled:
            pool.enter(choice, built)

        def best(field: Sequence[int], count: int) -> list[int]:
            return _spread(field, lambda number: _tile(pool.entrants[number][0]))[:count]

        def widen(field: list[int], leaders: int, changes: Callable[[Choice], Sequence[Choice]]) -> list[int]:
            """The ranking once the leaders' changed forms have joined the best of `field`."""
            choices = [pool.entrants[number][0] for number in best(field, leaders)]
            more = [each for choice in choices for each in changes(choice) if pool.is_new(each)]
            built = selection.build((site, choice) for choice in more)
            entered = [pool.enter(*pair) for pair in zip(more, built, strict=True)]
            numbers = [number for number in entered if number is not None]
            return ranking(pool.race(best(field, 2 * _LEADERS) + numbers, _ROUNDS)) if numbers else field

        def siblings(leader: Choice) -> list[Choice]:
            same = (each for each in ranked if _tile(each) == _tile(leader) and pool.is_new(each))
            return list(itertools.islice(same, _SIBLINGS))

        def variants(leader: Choice) -> list[Choice]:
            return leader.variants(site.task, site.dims)

        ranked = selection.ranked(site)
        field = widen(ranking(pool.race(range(len(pool.entrants)), _ROUNDS)), _LEADERS, siblings)
        # The second round can join two changes.
        finalists = best(widen(widen(field, _LEADERS, variants), 1, variants), _FINALISTS)
        samples = pool.race(list(dict.fromkeys(finalists + incumbent)), 8, 5 if _is_long(site) else 1)
        if not samples:
            raise CheckError(f"{site.task.place}: {site}: no candidate is right; the first, {faults[0]}")
        winner = ranking(samples)[0]
        if (
            incumbent
            and incumbent[0] in samples
            and not confirmed_win(samples[winner], samples[incumbent[0]])
        ):
            winner = incumbent[0]
        return pool.entrants[winner]


def confirmed_win(challenger: Sequence[float], incumbent: Sequence[float]) -> bool:
    ratios = [new / old for new, old in zip(challenger, incumbent, strict=True)]
    return max(ratios) < 1 and statistics.median(ratios) < 1 - _CONFIRMED_GAIN
