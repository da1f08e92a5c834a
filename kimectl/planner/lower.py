"""From a spec's lines to tasks, one a launch, with as much of each line fused as a kernel can take."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kimectl.families.task import ALIGNMENT, Stored, Task
from kimectl.ops.node import KERNEL, NUMBER, TENSOR, Node
from kimectl.ops.table import OPS
from kimectl.spec.model import Line, Spec


@dataclass(frozen=True)
class Lowered:
    tasks: tuple[Task, ...]
    tensors: dict[str, Stored]  # inputs, weights and all that the tasks write


def lower(spec: Spec) -> Lowered:
    lines = _needed_lines(spec)
    tiled = _tiled_weights(spec, lines)
    tensors = [Stored(tensor.name, tensor.shape, tensor.dtype, "input") for tensor in spec.inputs] + [
        Stored(
            weight.name, weight.shape, weight.dtype, "weight", "tiled" if weight.name in tiled else "dense"
        )
        for weight in spec.weights
    ]
    lowering = _Lowering(spec, {stored.name: stored for stored in tensors})
    for line in lines:
        lowering.line, lowering.place = line.tensor.name, line.place
        lowering.compute(line.value, Stored(line.tensor.name, line.tensor.shape, line.tensor.dtype, "line"))
    return Lowered(tuple(lowering.tasks), lowering.tensors)


def lower_exactly(spec: Spec) -> Lowered:
    """Tasks that write all that `lower`'s do, in f64, from dense weights and with no user's kernel."""
    lowered = lower(spec)
    tensors = {
        name: replace(stored, layout="dense") if stored.role == "weight" else stored
        for name, stored in lowered.tensors.items()
    }
    lowering = _Lowering(spec, tensors)
    for task in lowered.tasks:
        if task.value.reference:
            lowering.line, lowering.place = task.line, task.place
            lowering.compute(task.value.reference, task.output)
        else:
            lowering.tasks.append(replace(task, operands={name: tensors[name] for name in task.operands}))
    return Lowered(tuple(replace(task, exact=True) for task in lowering.tasks), tensors)


def _needed_lines(spec: Spec) -> list[Line]:
    needed, lines = {output.name for output in spec.outputs}, []
    for line in reversed(spec.lines):
        if line.tensor.name in needed:
            lines.append(line)
            needed.update(node.name for node in line.value.walk() if node.op == TENSOR)
    return lines[::-1]


def _tiled_weights(spec: Spec, lines: Sequence[Line]) -> set[str]:
    """A weight has one layout, so only those that nothing but products read can have theirs."""
    as_w: defaultdict[str, list[bool]] = defaultdict(list)
    for line in lines:
        as_w[line.value.name].append(False)
        for node in line.value.walk():
            for position, argument in enumerate(node.args):
                as_w[argument.name].append(node.op == "linear" and position == 1)
    return {
        weight.name
        for weight in spec.weights
        if weight.dtype.bytes == 2 and all(as_w[weight.name] or [False])
    }


def _kind(node: Node) -> str:
    return node.op if node.op in (TENSOR, NUMBER, KERNEL) else OPS[node.op].kind


def _heavy(node: Node) -> Iterator[Node]:
    """The products, norms and users' kernels that only elementwise ops separate from `node`."""
    if _kind(node) == "elementwise":
        for argument in node.args:
            yield from _heavy(argument)
    elif node.args or node.op == KERNEL:
        yield node


def _substitute(node: Node, replacements: dict[Node, Node]) -> Node:
    if node in replacements:
        return replacements[node]
    return replace(node, args=tuple(_substitute(argument, replacements) for argument in node.args))


class _Lowering:
    def __init__(self, spec: Spec, tensors: dict[str, Stored]) -> None:
        self.spec, self.tensors = spec, tensors
        self.tasks: list[Task] = []
        self.line = self.place = ""
        self._computed: dict[tuple[Node, str], Node] = {}

    def compute(self, value: Node, output: Stored) -> None:
        if value.op == "cast" and value.dtype == output.dtype:
            value = value.args[0]  # storing it rounds it
        if value.op == KERNEL and value.dtype == output.dtype and output.layout == "dense":
            stored = {argument: self._stored(argument) for argument in value.args}
            assert value.reference
            value = replace(_substitute(value, stored), reference=_substitute(value.reference, stored))
            anchors: tuple[Node, ...] = (value,)
        else:
            value, anchors = self._fuse(value)
        names = [node.name for node in value.walk() if node.op == TENSOR]
        operands = {name: self.tensors[name] for name in names}
        kernel = self.spec.kernels[value.name] if value.op == KERNEL else None
        self.tensors[output.name] = output
        self.tasks.append(
            Task(
                self.line,
                self.place,
                value,
                anchors,
                output,
                operands,
                self.spec.batch_invariant,
                kernel=kernel,
            )
        )

    def _fuse(self, value: Node) -> tuple[Node, tuple[Node, ...]]:
        """`value` and its anchors, once all else in it that is not elementwise has been given a task."""
        heavy = list(dict.fromkeys(_heavy(value)))
        whole = [node for node in heavy if node.shape == value.shape]
        products = [node for node in whole if _kind(node) == "product"]
        if products:
            groups = ([node for node in products if self._pairs(node, first)] for first in products)
            twins = next((group for group in groups if len(group) > 1), products[:1])
            anchors = {node: replace(node, args=tuple(map(self._factor, node.args))) for node in twins[:2]}
        else:
            anchors = {
                node: _substitute(
                    node, {inner: self._stored(inner) for each in node.args for inner in _heavy(each)}
                )
                for node in [node for node in whole if _kind(node) == "row"][:1]
            }
        others = {node: self._stored(node) for node in heavy if node not in anchors}
        return _substitute(value, anchors | others), tuple(dict.fromkeys(anchors.values()))

    def _pairs(self, product: Node, other: Node) -> bool:
        tiled = [
            node.args[1].op == TENSOR and self.tensors[node.args[1].name].layout == "tiled"
            for node in (product, other)
        ]
        return product.args[0] == other.args[0] and tiled[0] == tiled[1]

    def _factor(self, node: Node) -> Node:
        """An operand of a product, copied to longer rows if its own do not start where TMA can read."""
        tiled = node.op == TENSOR and self.tensors[node.name].layout == "tiled"
        awkward = node.dtype.bytes == 2 and int(node.shape[-1]) % ALIGNMENT and not tiled
        return self._stored(node, "padded" if awkward else "dense")

    def _stored(self, node: Node, layout: str = "dense") -> Node:
        """A tensor that holds `node`'s value, unrounded unless the node is a cast."""
        if node.op == "cast" and node.args[0].op in (TENSOR, KERNEL) and node.args[0].dtype == node.dtype:
            node = node.args[0]
        if node.op == TENSOR and layout == "dense":
            return node
        if (node, layout) not in self._computed:
            scratch = Stored(f"{self.line}.{len(self.tensors)}", node.shape, node.dtype, "scratch", layout)
            self.tensors[scratch.name] = scratch
            self.compute(node, scratch)
            self._computed[node, layout] = scratch.node
        return self._computed[node, layout]
