"""Choosing among each site's finalists by the time of the real chain, as the runtime runs it.

A site is searched in a loop with its two neighbours. In a model it also shares L2, the arena and the power
limit with all the others, and its weights come from memory.
"""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kimectl.base.processes import Worker
from kimectl.base.sizes import format_dims, resolve
from kimectl.families.sm90.lookahead import look_ahead
from kimectl.families.table import Choice
from kimectl.ir import ops
from kimectl.measure.method import Method
from kimectl.plan.layers import any_round
from kimectl.plan.model import Fold, Plan
from kimectl.planner.assemble import in_memory
from kimectl.planner.kernels import Built
from kimectl.planner.selection import Selection, Site, moved_launch
from kimectl.tune.candidates import SETUP_SECONDS
from kimectl.tune.turns import GpuLock
from kimectl.tune.worker import TuningWorker

Finalists = Sequence[tuple[Choice, Built]]  # the present choice among them

_LEAST_LAUNCHES = 12
_OCCURRENCES = 2  # of each repeated site, in the part of the chain that is timed
_MOST_COPIES = 32  # of that part's weights, through which a sample rotates
_ROUNDS = 6
_NARROW_FIELD = 8
_LEAST_GAIN = 0.002


def is_deep(chain: Sequence[Site]) -> bool:
    """Whether it is a model: long, and made by a repeated block."""
    repeated = any(any_round(site.task.line) != site.task.line for site in chain)
    return repeated and len(set(chain)) < len(chain) >= _LEAST_LAUNCHES


def _repeated(chain: Sequence[Site]) -> set[Site]:
    """Those that several rounds of a block have, and not just two lines that happen to be alike."""
    counts = Counter((site, any_round(site.task.line)) for site in chain)
    return {site for (site, _), count in counts.items() if count > 1}


def timed_part(chain: Sequence[Site]) -> Sequence[Site]:
    """Its start, as far as it takes to meet each repeated site again."""
    seen: Counter[Site] = Counter()
    end, repeated = 0, _repeated(chain)
    for index, site in enumerate(chain, 1):
        seen[site] += 1
        if seen[site] == _OCCURRENCES and site in repeated:
            end = index
    return chain[: end + 1]


def looked_up(sites: Sequence[Site]) -> frozenset[str]:
    """The weights that they read only as the table of an `embedding`."""
    nodes = [node for site in sites for value in site.task.values for node in value.walk()]
    tables = Counter(node.args[1].name for node in nodes if node.op is ops.EMBEDDING)
    reads = Counter(node.name for node in nodes if node.source and node.source.is_constant)
    return frozenset(name for name, count in tables.items() if reads[name] == count)


def rotating_bytes(sites: Sequence[Site]) -> int:
    """Of one copy of the inputs and weights that they read whole, and of the state that they are taken to."""
    tables = looked_up(sites)
    operands = {each for site in sites for each in site.task.operands if each.role in ("input", "weight")}
    sizes = [each.bytes for each in operands if each.buffer not in tables]
    sizes += [site.task.bytes for site in sites if any(each.role == "state" for each in site.task.operands)]
    return sum(resolve(sizes, sites[0].dims))


def chain_start(plan: Plan, bucket: str, length: int) -> Plan:
    """Only a bucket's first steps and what they use, so that their own weights can fill a rotation."""
    (program,) = plan.programs
    (whole,) = (each for each in program.buckets if format_dims(each.dims) == bucket)
    steps, folds = whole.steps[:length], list[Fold]()
    names = {name for step in steps for name in step.launch.buffers}
    for fold in reversed(program.folds):
        if fold.name in names:
            folds.insert(0, fold)
            names.update(fold.launch.buffers)
    slots = tuple(slot for slot in program.slots if slot.weight in names)
    return replace(
        plan,
        weights=tuple(each for each in plan.weights if each.name in names),
        state=tuple(each for each in plan.state if each.name in names),
        programs=(replace(program, slots=slots, folds=tuple(folds), buckets=(replace(whole, steps=steps),)),),
    )


def chain_winner(samples: Mapping[int, Sequence[float]]) -> int:
    """0 is the present choice. It gives way to one that is faster in all rounds but one."""
    ratios = {
        number: sorted(new / old for new, old in zip(times, samples[0], strict=True))
        for number, times in samples.items()
    }
    gains = {number: 1 - statistics.median(each) for number, each in ratios.items() if each[-2] < 1}
    best = max(gains, key=gains.__getitem__, default=0)
    return best if gains.get(best, 0) > _LEAST_GAIN else 0


def tune_chain(
    worker: Worker[TuningWorker],
    turns: GpuLock,
    selection: Selection,
    chain: Sequence[Site],
    plan: Plan,
    finalists: Mapping[Site, Finalists],
) -> None:
    """Settles the repeated sites, one after another. `plan` gives the bucket's weights, folds and arena."""
    part, repeated = timed_part(chain), _repeated(chain)
    contested = [site for site, own in finalists.items() if len(own) > 1 and site in repeated]
    if not contested:
        return
    start, dims = chain_start(plan, chain[0].bucket, len(part)), chain[0].dims
    work = start.programs[0].buckets[0].work(dims)
    rotation = min(Method().rotation_for(*work), _MOST_COPIES * rotating_bytes(part))
    with turns.shared():
        worker.call(
            SETUP_SECONDS, TuningWorker.open_chain, start, selection.spec, dims, rotation, looked_up(part)
        )
    # With wide fields, one site's choice changes what suits the others.
    wide = any(len(finalists[site]) > _NARROW_FIELD for site in contested)
    for site in contested * (2 if wide else 1):
        present = [selection.step(each) for each in part]
        field = sorted(finalists[site], key=lambda each: each[0] != selection.choices[site])
        for number, (choice, built) in enumerate(field):
            steps = [
                replace(built, launch=moved_launch(site.task, built.launch, each.task))
                if each == site
                else step
                for each, step in zip(part, present, strict=True)
            ]
            kernels = {step.kernel.name: step.kernel for step in steps}.values()
            light = [replace(kernel, ptx="", source="") for kernel in kernels]
            chosen = [(each.task, choice if each == site else selection.choices[each]) for each in part]
            launches = [in_memory(step.launch, selection.lowered.shared) for step in steps]
            launches = look_ahead(chosen, launches)
            with turns.shared():
                worker.call(SETUP_SECONDS, TuningWorker.admit_chain, number, light, launches)
        with turns.alone():
            samples = worker.call(SETUP_SECONDS, TuningWorker.race, range(len(field)), _ROUNDS, 0)
        selection.choose(site, *field[chain_winner(samples)], tuned=True)
