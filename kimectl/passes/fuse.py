"""Joining launches across lines. Every line keeps its rounding, so no result changes.

`fuse` computes a value inside its one reader's launch, and no longer stores it. `merge` then joins launches
that both keep their outputs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import BY_BOTH, epilogue_operands, variation
from kimectl.families.table import speed_tier
from kimectl.families.task import Task, heavy_nodes
from kimectl.ir import ops
from kimectl.ir.graph import Definition, Graph, rounded, unrounded
from kimectl.ir.node import tensor
from kimectl.ir.operand import Operand
from kimectl.passes.partition import choose_anchors, lookups
from kimectl.spec.model import Spec

# A value that is read twice is written out twice in the source, so a chain of lines can grow without bound.
_MOST_TERMS = 256
_DEEPEST = 64  # expressions are walked by recursion
# Each operand takes registers, which a product's kernel has few of for those as large as its output.
_MOST_OPERANDS, _MOST_LARGE_OPERANDS = 16, 2
_MOST_SIBLINGS = 4


class _Fusion:
    """A graph of single outputs, whose definitions are being moved into their readers."""

    def __init__(self, definitions: Iterable[Definition], graph: Graph, spec: Spec, target: Target) -> None:
        self._outputs, self._spec, self._target = graph.outputs, spec, target
        self.tasks = {each.name: Task.of(each, spec) for each in definitions}
        self._order = {name: index for index, name in enumerate(self.tasks)}
        self._readers: defaultdict[str, set[str]] = defaultdict(set)
        for name, task in self.tasks.items():
            for read in task.reads:
                self._readers[read].add(name)

    def run(self, wanted: Callable[[Task, Task], bool]) -> None:
        """Fuses each producer and reader that are `wanted` and can be, until none is left."""
        count = None
        while count != len(self.tasks):
            count = len(self.tasks)
            for name in reversed(list(self.tasks)):
                producer, (reader, *others) = self.tasks[name], self._readers[name] or {""}
                if reader and not others and wanted(producer, self.tasks[reader]) and not self.obstacle(name):
                    self.tasks[reader] = joined(producer, self.tasks[reader])
                    del self.tasks[name]
                    for read in producer.reads:
                        self._readers[read] = self._readers[read] - {name} | {reader}

    def obstacle(self, name: str) -> str:
        """Why this value must be stored. Empty if it need not be."""
        producer = self.tasks[name]
        readers = [self.tasks[each] for each in sorted(self._readers[name], key=self._order.__getitem__)]
        if name in self._outputs:
            return "it is an output"
        if producer.output.updates:
            return "it is state"
        if producer.output.role == "fold" and any(each.output.role != "fold" for each in readers):
            return "it depends on weights alone, so it is computed at load and refit"
        if not readers:
            return "a kernel of yours writes it, though nothing reads it"
        is_one_call = all(each.kernel and each.value.args == readers[0].value.args for each in readers)
        if len(readers) > 1 and not (is_one_call and len({each.line for each in readers}) == 1):
            return f"it has several readers: {', '.join(each.name for each in readers)}"
        return _memory_obstacle(producer, readers[0]) or self._launch_obstacle(producer, readers[0])

    def _launch_obstacle(self, producer: Task, reader: Task) -> str:
        whole = joined(producer, reader)
        too_long = whole.value.terms > _MOST_TERMS or whole.value.depth > _DEEPEST
        if too_long or len(whole.operands) > _MOST_OPERANDS:
            return f"the expression of {reader.name} would be too large for one kernel"
        in_prologue = any(heavy_nodes(each) for anchor in whole.anchors for each in anchor.args)
        if set(whole.anchors) != set(choose_anchors(whole.value)) or (
            in_prologue and isinstance(whole.op, ops.RowOp)
        ):
            if reader.op:
                return f"one launch cannot do both its {producer.op} and the {reader.op} of {reader.name}"
            return f"its {producer.op} has another shape than {reader.name}"
        if whole.op and not isinstance(whole.op, ops.RowOp) and (found := lookups(whole.value)):
            return f"one launch cannot do a {whole.op} and read {found[0].name or found[0].op}"
        costly = not all(map(ops.is_cheap, producer.value.walk()))
        if costly and not producer.op and producer.output.shape != _walked_shape(reader):
            return f"{reader.name} broadcasts it, and would compute it again for each element"
        if whole.real is DType.F64 and DType.F32 in (producer.real, reader.real):
            return f"only one of it and {reader.name} computes in f64"
        anchored = producer if producer.op else reader
        if isinstance(whole.op, ops.Product) and _large(whole) > max(_MOST_LARGE_OPERANDS, _large(anchored)):
            return f"with {reader.name}, the {whole.op} would read too many full-size tensors"
        if whole.op and not _as_fast(whole, anchored, self._spec, self._target):
            return f"no fast kernel on {self._target.name} does it together with {reader.name}"
        return ""


def _memory_obstacle(producer: Task, reader: Task) -> str:
    if producer.kernel or reader.kernel:
        return "a kernel of yours is a launch by itself"
    if isinstance(producer.op, ops.Standalone):
        return f"{producer.op} is a launch by itself"
    if isinstance(producer.op, ops.Copy) or producer.op is ops.WGRAD_PARTS:
        return f"it is a {producer.op}, which {reader.name} reads from memory"
    if _in_anchor(producer, reader) and not isinstance(reader.op, ops.RowOp):
        return f"the {reader.op} of {reader.name} reads its operands from memory"
    if reads_otherwise(reader, producer.output):
        return f"{reader.name} reads it in another shape or order"
    return ""


def reads_otherwise(reader: Definition, written: Operand) -> bool:
    """Whether it needs elements of that buffer from other places than its own."""
    looked_up = (
        each for node in reader.value.walk() if isinstance(node.op, ops.Lookup) for each in node.operands
    )
    others = (each for each in reader.operands if each != written)
    return any(each.buffer == written.buffer for each in (*looked_up, *others))


def _in_anchor(producer: Task, reader: Task) -> bool:
    return any(each.buffer == producer.name for anchor in reader.anchors for each in anchor.operands)


def _walked_shape(task: Task) -> Shape:
    return task.anchors[0].args[0].shape if isinstance(task.op, ops.RowOp) else task.output.shape


def _large(task: Task) -> int:
    return sum(variation(operand) == BY_BOTH for operand in epilogue_operands(task))


def _as_fast(new: Task, old: Task, spec: Spec, target: Target) -> bool:
    buckets = [{}] if new.output.role == "fold" else spec.buckets
    return all(speed_tier(new, dims, target) <= speed_tier(old, dims, target) for dims in buckets)


def joined(producer: Task, reader: Task) -> Task:
    value = reader.value.substitute({tensor(producer.output): rounded(producer.value, producer.output)})
    own = (producer.name,) if producer.name == producer.line else ()
    # A copy into padded rows leaves the work to the producer, so the launch goes by that one's line.
    is_copy = reader.value.op is ops.TENSOR and reader.output.role == "scratch"
    return replace(
        reader,
        values=(unrounded(value, reader.output),),
        line=producer.line if is_copy else reader.line,
        fused=(*producer.fused, *own, *reader.fused),
    )


def fuse(graph: Graph, spec: Spec, target: Target) -> Graph:
    fusion = _Fusion(graph.definitions, graph, spec, target)
    # Elementwise work joins the launch before it if it can, since that stores the least.
    fusion.run(lambda producer, reader: not reader.op)
    fusion.run(lambda producer, reader: not _in_anchor(producer, reader))
    fusion.run(lambda producer, reader: True)
    return replace(graph, definitions=tuple(task.definition for task in fusion.tasks.values()))


def reasons_for_storing(graph: Graph, spec: Spec, target: Target) -> dict[str, str]:
    """For each buffer that a graph writes after the passes, why it was not fused into its reader."""
    fusion = _Fusion((part for each in graph.definitions for part in each.parts), graph, spec, target)
    return {name: fusion.obstacle(name) or "the norm in its launch reads it too" for name in fusion.tasks}


def merge(graph: Graph, spec: Spec, target: Target) -> Graph:
    """Joins products of one x, the parts of one routing, and a norm with the line that it normalises."""
    tasks: list[Task] = []
    for task in (Task.of(definition, spec) for definition in graph.definitions):
        for index, merged in _partners(tasks, task):
            between, earlier = tasks[index + 1 :], tasks[index]
            can_rise = all(set(each.writes).isdisjoint(task.reads) for each in between)
            can_sink = all(set(each.reads).isdisjoint(earlier.writes) for each in between)
            if (can_rise or can_sink) and _as_fast(merged, task, spec, target):
                tasks[index:] = [merged, *between] if can_rise else [*between, merged]
                break
        else:
            tasks.append(task)
    return replace(graph, definitions=tuple(task.definition for task in tasks))


def _partners(earlier: list[Task], task: Task) -> Iterator[tuple[int, Task]]:
    """The places of the earlier tasks that `task` could share a launch with, each with that launch."""
    is_norm, kind = isinstance(task.op, ops.Norm), _kind(task)
    if task.output.role in ("fold", "state") or not (is_norm or kind):
        return
    x = task.anchors[0].args[0]
    for index in reversed(range(len(earlier))):
        other = earlier[index]
        is_alike = other.real is task.real or isinstance(task.op, ops.Routing)
        if other.output.role in ("fold", "state") or not is_alike:
            continue
        if is_norm and x == tensor(other.output):
            if not other.op and not reads_otherwise(task, other.output):
                value = task.value.substitute({x: rounded(other.value, other.output)})
                yield index, _side_by_side(replace(task, values=(value,)), other, other, task)
            return
        repeats = isinstance(task.op, ops.Routing) and any(each.op is task.op for each in other.values)
        independent = set(other.writes).isdisjoint(task.reads) and not repeats
        if kind and kind == _kind(other) and independent and len(other.outputs) < _MOST_SIBLINGS:
            yield index, _side_by_side(other, task, other, task)
        if any(each.buffer in other.writes for each in x.operands):
            return


def _kind(task: Task) -> tuple[object, ...]:
    """What tasks must share to be one launch. Empty for a task that cannot join others."""
    if isinstance(task.op, ops.Routing):
        return task.value.args[0], task.value.options
    if task.op not in (ops.LINEAR, ops.MATMUL) or len(task.anchors) > len(task.outputs):
        return ()
    product, (_, (w, *_)), output = task.anchors[0], task.factors, task.output
    held = w.dtype, w.layout, w.quantization, w.is_constant, len(w.shape), task.transposed
    return product.op, product.args[0], product.tf32, held, output.dtype, output.shape[:-1], output.is_aligned


def _side_by_side(first: Task, second: Task, *in_order: Task) -> Task:
    lines = dict.fromkeys(line for task in in_order for line in task.line.split(", "))
    return replace(
        first,
        outputs=first.outputs + second.outputs,
        values=first.values + second.values,
        line=", ".join(lines),
        fused=first.fused + second.fused,
    )
