"""The search: the cost model's best candidates, the leaders' siblings and variants, and a longer final.

Buckets are searched side by side, each by a worker of its own, and a model's then as chains.
"""

import itertools
import math
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue
from threading import Event
from typing import TypeVar

from kimectl.base.errors import CheckError, InputError
from kimectl.base.processes import Worker, WorkerLost
from kimectl.base.sizes import evaluate, resolve
from kimectl.families.table import Choice
from kimectl.measure.method import Method
from kimectl.measure.timing import ranking, rough_microseconds
from kimectl.plan.model import Plan
from kimectl.planner.assemble import assemble_program, weight_slots
from kimectl.planner.kernels import Built, Progress
from kimectl.planner.selection import Selection, Site
from kimectl.tune.candidates import SETUP_SECONDS, CandidatePool
from kimectl.tune.chain import Finalists, is_deep, looked_up, rotating_bytes, tune_chain
from kimectl.tune.turns import GpuLock
from kimectl.tune.worker import TuningContext, TuningWorker
from kimectl.verify.paging import MOST_STATE_BYTES, sample_state_dims
from kimectl.verify.tolerance import line_tolerance, tolerance

Item = TypeVar("Item")
Compiled = Mapping[Site, Sequence[tuple[Choice, Built | InputError]]]

_CANDIDATES = 24
_OF_ONE_TILE = 2  # so that one error of the model, or one leader's variants, cannot fill a list
_LEADERS, _FINALISTS = 3, 4
_ROUNDS = 4
# A call may overlap another plan's, or lie among other kernels. A sample has a run of each, since overlapping
# launches crowd into some multiprocessors only after several in a row.
_APART = 0.5
_SIBLINGS = 2  # further configurations of each leader's tile
# With more arithmetic than this a task is limited by power, and its neighbours no longer matter.
_LONG_MICROSECONDS = 150
# A choice in a lock file gives way only to one that wins every round of the final, and by this much.
_CONFIRMED_GAIN = 0.01
# In a model, a site with less than this share of the time gets fewer candidates, and a shorter search.
_MINOR_SHARE, _MINOR_CANDIDATES = 0.03, 4
_MODEL_SAMPLE_MICROSECONDS, _MODEL_ROTATION_BYTES = 2000, 400_000_000
_MODEL_COPIES = 10  # of large weights, or what is prefetched of each would survive a rotation
_MOST_WORKERS, _WORKER_BYTES = 6, 3 << 30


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


def shortlist(ranked: Sequence[Choice], count: int = _CANDIDATES) -> list[Choice]:
    """All of a user's candidates and of the library's, and the best of ours."""
    if ranked[0].family == "user":
        return list(ranked)
    library = [choice for choice in ranked if choice.family == "cublaslt"]
    return _spread((choice for choice in ranked if choice not in library), _tile)[:count] + library


def _microseconds(site: Site) -> float:
    return rough_microseconds(*resolve((site.task.flops, site.task.bytes), site.dims))


def _is_long(site: Site) -> bool:
    return rough_microseconds(evaluate(site.task.flops, site.dims), 0) > _LONG_MICROSECONDS


def _chain_of(selection: Selection, site: Site) -> list[Site]:
    return next(chain for chain in selection.chains if chain[0].bucket == site.bucket)


def minor_sites(chain: Sequence[Site]) -> set[Site]:
    """Those of a model that hardly matter, such as its first layer's own and its head's."""
    if not is_deep(chain):
        return set()
    once = {site: _microseconds(site) for site, count in Counter(chain).items() if count == 1}
    whole = sum(map(_microseconds, chain))
    return {site for site, own in once.items() if own < _MINOR_SHARE * whole and not site.task.kernel}


def _ragged(selection: Selection, site: Site) -> dict[str, int] | None:
    dims = {name: max(size - 1, 1) for name, size in site.dims.items()}
    usable = site.task.kernel and all(evaluate(each.holds, dims) for each in selection.spec.conditions)
    return dims if usable else None


def _sampling(site: Site, timed: Sequence[Site], deep: bool) -> tuple[float, int]:
    """The length of a call of the `timed` sites, and the bytes that their operands rotate through.

    A sample is a whole rotation, which for a model's small weights and long launches would take many
    milliseconds. Such launches push the weights out of L2 themselves, so a model's samples are kept short:
    its launches take about twice their rough time.
    """
    microseconds = sum(map(_microseconds, timed))
    rotation = Method().rotation_for(*resolve((site.task.flops, site.task.bytes), site.dims))
    if not deep:
        return microseconds, rotation
    given, copies = rotating_bytes(timed), max(2, int(_MODEL_SAMPLE_MICROSECONDS / (2 * microseconds)))
    return 2 * microseconds, min(rotation, max(_MODEL_ROTATION_BYTES, _MODEL_COPIES * given), given * copies)


def context_for(selection: Selection, site: Site) -> TuningContext:
    chain = _chain_of(selection, site)
    index = chain.index(site)
    # In a model, most of a site's launches follow what its second does, and not the embedding.
    again = chain.index(site, index + 1) if is_deep(chain) and chain.count(site) > 1 else index
    # A short chain runs in a loop as a whole. A user's kernel is no neighbour: it may be unsound.
    reach = 0 if _is_long(site) else 2 if len(chain) <= 3 else 1
    before, after = (
        [each for each in part if not each.task.kernel]
        for part in (chain[max(0, again - reach) : again], chain[index + 1 : index + 1 + reach])
    )
    is_at_an_end = index <= len(before) or index + len(after) == len(chain) - 1
    task = site.task
    slots, packers = weight_slots(
        selection, {name for each in (*before, site, *after) for name in each.task.reads}
    )
    lines = {line.name: line for line in selection.spec.lines}
    # A user's kernel is checked against its whole reference, which may round on the way.
    tolerances = {
        part.name: tolerance(part.value.reference or part.value, part.output.dtype)
        for part in task.parts
        if part.name not in task.scratch
    }
    # A line's reference does not come from the scratch values that its last launch is given.
    for name in tolerances.keys() & lines:
        tolerances[name] = max(tolerances[name], line_tolerance(lines[name]))
    earlier, later = ([*map(selection.step, part)] for part in (before, after))
    return TuningContext(
        selection.spec,
        site.dims,
        (*packers, *(each.kernel for each in earlier + later)),
        slots,
        tuple(each.launch for each in earlier),
        tuple(each.launch for each in later),
        task.reads,
        tolerances,
        frozenset(lines.keys() - {*task.fused, *task.writes}),
        *_sampling(site, (*before, site, *after), is_deep(chain)),
        selection.target,
        _ragged(selection, site),
        looked_up((*before, site, *after)) if is_deep(chain) else frozenset(),
        task.overwrites,
        task.scratch,
        _APART if is_at_an_end and not is_deep(chain) else 0,
    )


class Tuner:
    def __init__(
        self,
        worker: Worker[TuningWorker],
        warn: Callable[[str], None],
        progress: Progress | None = None,
    ) -> None:
        self._worker, self._warn, self._progress = worker, warn, progress
        self._turns = GpuLock()

    def tune(self, selection: Selection, sites: Sequence[Site]) -> Iterator[Site]:
        """Gives each site its fastest sound choice, and yields it. In doubt, a tuned choice stays."""
        # Users' kernels are seldom many, and each worker would have to run their references.
        several = len({site.bucket for site in sites}) > 1 and not selection.spec.kernels
        together = several or (sites and is_deep(selection.chains[0]))
        tune = self._tune_buckets if together else self._tune_in_turn
        for done, site in enumerate(tune(selection, sites), 1):
            if self._progress:
                self._progress("tuning", done, len(sites))
            yield site

    def _tune_in_turn(self, selection: Selection, sites: Sequence[Site]) -> Iterator[Site]:
        compiled = _compile(selection, sites, self._progress)
        if self._progress:
            self._progress("tuning", 0, len(sites))
        for site in sites:
            selection.choose(site, *self._search(self._worker, selection, site, compiled)[0], tuned=True)
            yield site

    def _tune_buckets(self, selection: Selection, sites: Sequence[Site]) -> Iterator[Site]:
        buckets = [[site for site in sites if site.bucket == chain[0].bucket] for chain in selection.chains]
        # The largest take the longest, so they go first.
        buckets, stopped = [own for own in reversed(buckets) if own], Event()
        idle: SimpleQueue[Worker[TuningWorker]] = SimpleQueue()

        def work(own: Sequence[Site], compiled: Future[Compiled], plan: Plan) -> Sequence[Site]:
            worker = idle.get()
            try:
                worker.call(SETUP_SECONDS, TuningWorker.prepare, selection.spec, selection.target)
                self._tune_bucket(worker, selection, compiled.result(), plan, stopped)
            finally:
                idle.put(worker)
            return own

        if self._progress:
            self._progress("tuning", 0, len(sites))
        with ExitStack() as cleanup:
            # One bucket at a time, since the next finds many of its kernels in the cache.
            compiler = ThreadPoolExecutor(1, "kimectl-shortlists")
            cleanup.callback(compiler.shutdown, cancel_futures=True)
            compiled = [compiler.submit(_compile, selection, own, None) for own in buckets]
            device, room = self._worker.call(
                SETUP_SECONDS, TuningWorker.prepare, selection.spec, selection.target
            )
            count, plan = min(len(buckets), _workers(selection, room)), _layout(selection, buckets)
            idle.put(self._worker)
            for _ in range(count - 1):
                idle.put(cleanup.enter_context(Worker(TuningWorker, device)))
            pool = ThreadPoolExecutor(count, "kimectl-tune")
            cleanup.callback(pool.shutdown, cancel_futures=True)
            cleanup.callback(compiler.shutdown, wait=False, cancel_futures=True)
            cleanup.callback(stopped.set)
            jobs = [pool.submit(work, *each, plan) for each in zip(buckets, compiled, strict=True)]
            for job in as_completed(jobs):
                yield from job.result()

    def _tune_bucket(
        self,
        worker: Worker[TuningWorker],
        selection: Selection,
        compiled: Compiled,
        plan: Plan,
        stopped: Event,
    ) -> None:
        finalists = {}
        for site in compiled:
            if stopped.is_set():
                return
            finalists[site] = self._search(worker, selection, site, compiled)
            selection.choose(site, *finalists[site][0], tuned=True)
        if not is_deep(chain := _chain_of(selection, site)):
            return
        try:
            tune_chain(worker, self._turns, selection, chain, plan, finalists)
        except WorkerLost as error:
            raise CheckError(f"{selection.spec.name} at {site.bucket}: in the whole chain, {error}") from None

    def _search(
        self, worker: Worker[TuningWorker], selection: Selection, site: Site, compiled: Compiled
    ) -> Finalists:
        """The winner comes first."""
        faults = []

        def reject(choice: Choice, fault: str) -> None:
            faults.append(f"{choice}: {fault}")
            self._warn(f"{site}: rejected {faults[-1]}")

        pool = CandidatePool(worker, self._turns, context_for(selection, site), reject)
        present = pool.enter(selection.choices[site], selection.step(site))
        incumbent = [present] if present is not None and site in selection.tuned else []
        for choice, built in compiled[site]:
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

        ranked, chain = selection.ranked(site), _chain_of(selection, site)
        if is_deep(chain) and len(pool.entrants) == 1 and not variants(pool.entrants[0][0]):
            return pool.entrants
        field = ranking(pool.race(range(len(pool.entrants)), _ROUNDS))
        if site in minor_sites(chain):
            finalists = field[:2]
        else:
            field = widen(field, _LEADERS, siblings)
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
            return [pool.entrants[incumbent[0]]]
        # A decoder's short launches overlap several neighbours, so only the chain can tell them apart.
        overlapping = selection.spec.state and not any(map(_is_long, chain))
        others = range(len(pool.entrants)) if overlapping else ()
        return [pool.entrants[number] for number in dict.fromkeys([*ranking(samples), *others])]


def _compile(selection: Selection, sites: Sequence[Site], progress: Progress | None) -> Compiled:
    """Each site's shortlist, less those that spill more than its present choice."""
    minor = set().union(*map(minor_sites, selection.chains))
    wanted = [
        (site, choice)
        for site in sites
        for choice in shortlist(selection.ranked(site), _MINOR_CANDIDATES if site in minor else _CANDIDATES)
    ]
    compiled: dict[Site, list[tuple[Choice, Built | InputError]]] = {site: [] for site in sites}
    for (site, choice), built in zip(wanted, selection.build(wanted, progress), strict=True):
        if site.task.kernel or not (
            isinstance(built, Built) and built.spill_penalty > selection.built[site].spill_penalty
        ):
            compiled[site].append((choice, built))
    return compiled


def _layout(selection: Selection, buckets: Sequence[Sequence[Site]]) -> Plan:
    """A plan of these buckets with the present choices, light enough to send to a worker."""
    program = assemble_program(selection, [_chain_of(selection, own[0]) for own in reversed(buckets)])
    kernels = tuple(replace(kernel, ptx="", source="") for kernel in program.kernels)
    spec = selection.spec
    return Plan(
        spec.name,
        {},
        spec.inputs,
        spec.outputs,
        spec.weights,
        (replace(program, kernels=kernels),),
        state=spec.state,
    )


def _workers(selection: Selection, free_bytes: int) -> int:
    """As many as there are cores to feed them, and memory for their weights, state and f64 values."""
    graph, largest = selection.spec.graph, selection.spec.buckets[-1]
    sizes = [math.prod(resolve(each.shape, {})) * each.dtype.bytes for each in graph.weights]
    weights = sum(sizes) * 5 // 4 + 3 * max(sizes, default=0)
    dims = largest | sample_state_dims(selection.spec, largest)
    elements = max(math.prod(resolve(line.output.shape, dims)) for line in graph.definitions)
    state = MOST_STATE_BYTES if selection.spec.state_dims else 0
    need = _WORKER_BYTES + weights + 2 * state + 8 * 8 * elements
    return max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // 2, free_bytes // need))


def confirmed_win(challenger: Sequence[float], incumbent: Sequence[float]) -> bool:
    ratios = [new / old for new, old in zip(challenger, incumbent, strict=True)]
    return max(ratios) < 1 and statistics.median(ratios) < 1 - _CONFIRMED_GAIN
