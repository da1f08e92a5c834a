"""What became of each line of a spec: the launch that stores it or computes it on the way, and why."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kimectl.base.sizes import format_dims, format_shape
from kimectl.base.targets import TARGETS, Target
from kimectl.families.sm90.gemv import GEMV
from kimectl.families.task import Dims, Task
from kimectl.ir import ops
from kimectl.ir.graph import Graph, format_node, unrounded
from kimectl.ir.operand import Operand
from kimectl.passes.canonicalise import canonicalise, simplified
from kimectl.passes.fuse import reasons_for_storing
from kimectl.passes.joins import bucket_tasks
from kimectl.passes.pipeline import Lowered, lower
from kimectl.plan.launch import WORKSPACE, Launch
from kimectl.plan.model import Program
from kimectl.spec.model import Spec


@dataclass(frozen=True)
class StoredValue:
    name: str
    type: str  # such as "bf16[tokens, 4096]"
    expression: str
    reason: str  # why it was not fused into its reader


@dataclass(frozen=True)
class ExplainedLaunch:
    line: str
    reads: tuple[str, ...]
    stores: tuple[StoredValue, ...]
    fused: tuple[str, ...]


@dataclass(frozen=True)
class Explanation:
    arch: str
    # False for a plan whose launches are not those that the passes give now. Reasons are then unknown.
    current: bool
    inputs: Mapping[str, str]  # each with its type
    outputs: tuple[str, ...]
    folds: tuple[ExplainedLaunch, ...]
    launches: tuple[ExplainedLaunch, ...]
    in_place: Mapping[str, str]  # lines that only rename or view a tensor, each with its expression
    unused: tuple[str, ...]


def explain_spec(spec: Spec, target: Target) -> Explanation:
    lowered = lower(spec, target)
    return _explain_lowered(spec, lowered, _chains(spec, lowered, target), target)


def explain_program(spec: Spec, program: Program) -> Explanation:
    """A plan does not store its graph. The passes give it again, unless they have changed since."""
    target = TARGETS[program.arch]
    chains = _chains(spec, lowered := lower(spec, target), target)
    if _agree(program, lowered, chains):
        return _explain_lowered(spec, lowered, chains, target)
    return _explain_own(spec, program)


def _chains(spec: Spec, lowered: Lowered, target: Target) -> list[list[Task]]:
    return bucket_tasks(lowered, [{**dims, **spec.state_dims} for dims in spec.buckets], target)


def _joins(spec: Spec, lowered: Lowered, chains: Sequence[Sequence[Task]]) -> dict[str, str]:
    """For each value that some buckets do not store, words that say which."""
    lacking: dict[str, list[Dims]] = {}
    for dims, tasks in zip(spec.buckets, chains, strict=True):
        for name in {task.name for task in lowered.tasks}.difference(*(task.writes for task in tasks)):
            lacking.setdefault(name, []).append(dims)

    def where(buckets: list[Dims]) -> str:
        for dim in spec.dims:
            most = max(dims[dim] for dims in buckets)
            if len(buckets) > 1 and buckets == [dims for dims in spec.buckets if dims[dim] <= most]:
                return f"every bucket up to {dim}={most}"
        return ", ".join(map(format_dims, buckets))

    return {name: f"; but it shares its reader's launch at {where(each)}" for name, each in lacking.items()}


def _type(operand: Operand) -> str:
    return f"{operand.dtype}{format_shape(operand.shape)}"


def _inputs(graph: Graph) -> dict[str, str]:
    return {each.buffer: _type(each) for each in graph.inputs}


def _explain_lowered(
    spec: Spec, lowered: Lowered, chains: Sequence[Sequence[Task]], target: Target
) -> Explanation:
    graph, reasons = spec.graph, reasons_for_storing(lowered.graph, spec, target)
    reasons |= {name: reasons[name] + words for name, words in _joins(spec, lowered, chains).items()}
    order = {line.name: index for index, line in enumerate(graph.definitions)}

    def explained(task: Task) -> ExplainedLaunch:
        stores = tuple(
            StoredValue(part.name, _type(part.output), format_node(part.value), reasons[part.name])
            for part in task.parts
        )
        return ExplainedLaunch(
            task.line, task.reads, stores, tuple(sorted(task.fused, key=order.__getitem__))
        )

    kept = canonicalise(graph, spec, target).buffers
    computed = {
        name
        for task in (*lowered.tasks, *lowered.folds)
        for name in (*task.writes, *task.fused, *task.line.split(", "))
    }
    in_place = {
        line.name: format_node(line.value)
        for line in spec.lines
        if line.name in kept and line.name not in computed
    }
    for line in spec.lines:
        value = unrounded(simplified(line.value), line.output)
        source = ops.untransposed(value)
        if line.name not in kept and source.op is ops.TENSOR:
            in_place[line.name] = format_node(value)
    return Explanation(
        arch=target.name,
        current=True,
        inputs=_inputs(graph),
        outputs=graph.outputs,
        folds=tuple(map(explained, lowered.folds)),
        launches=tuple(map(explained, lowered.tasks)),
        in_place=in_place,
        unused=tuple(name for name in order if name not in kept and name not in in_place),
    )


def _agree(program: Program, lowered: Lowered, chains: Sequence[Sequence[Task]]) -> bool:
    memories = lowered.memories
    weights = {slot.weight for slot in program.slots}

    def is_of(launch: Launch, task: Task) -> bool:
        written, read = ({memories.get(name, name) for name in side} for side in (task.writes, task.reads))
        others = set(launch.buffers) - {*written, *read, WORKSPACE}
        prefetches = launch.kernel.startswith(f"{GEMV.name}_") and others <= weights
        return written <= set(launch.buffers) and (not others or prefetches)

    def same(launches: list[Launch], tasks: Sequence[Task]) -> bool:
        return len(launches) == len(tasks) and all(map(is_of, launches, tasks))

    return same([fold.launch for fold in program.folds], lowered.folds) and all(
        same([step.launch for step in bucket.steps], tasks)
        for bucket, tasks in zip(program.buckets, chains, strict=True)
    )


def _explain_own(spec: Spec, program: Program) -> Explanation:
    """From the plan's launches alone: a buffer is stored by the first launch that names it."""
    graph, bucket = spec.graph, program.buckets[0]
    lines = {line.name: line for line in graph.definitions}
    held = {*graph.outputs, *(each.name for each in bucket.buffers), *(each.name for each in program.folds)}
    waiting = set(held)

    def stored(name: str) -> StoredValue:
        if line := lines.get(name):
            return StoredValue(name, _type(line.output), format_node(line.value), "")
        return StoredValue(name, "", "", "")

    def explained(launches: Iterable[tuple[str, Launch]]) -> tuple[ExplainedLaunch, ...]:
        found = []
        for line, launch in launches:
            named = [name for name in dict.fromkeys(launch.buffers) if name != WORKSPACE]
            writes = [name for name in named if name in waiting]
            waiting.difference_update(writes)
            reads = tuple(name for name in named if name not in writes)
            fused = tuple(each.name for each in graph.behind(writes, held) if each.name not in held)
            found.append(ExplainedLaunch(line, reads, tuple(map(stored, writes)), fused))
        return tuple(found)

    live = {line.name for line in spec.lines}
    return Explanation(
        arch=program.arch,
        current=False,
        inputs=_inputs(graph),
        outputs=graph.outputs,
        folds=explained((fold.name, fold.launch) for fold in program.folds),
        launches=explained((step.line, step.launch) for step in bucket.steps),
        in_place={},
        unused=tuple(name for name in lines if name not in live),
    )
