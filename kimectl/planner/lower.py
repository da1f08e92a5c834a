"""From a spec's lines to tasks, one a launch, with as much of each line fused as a kernel can take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kimectl.families.task import ALIGNMENT, Stored, Task
from kimectl.families.window import FORWARD, PATCHES, geometry
from kimectl.ops.node import KERNEL, NUMBER, TENSOR, Node
from kimectl.ops.table import OPS
from kimectl.planner.layouts import weight_layouts
from kimectl.spec.model import Spec


@dataclass(frozen=True)
class Lowered:
    tasks: tuple[Task, ...]
    tensors: dict[str, Stored]  # inputs, weights and all that the tasks write
    folds: tuple[Task, ...]  # elementwise tasks on weights alone, which run when those change


def lower(spec: Spec) -> Lowered:
    lines = spec.lines_behind(output.name for output in spec.outputs)
    layouts = weight_layouts(spec, lines)
    tensors = [Stored(each.name, each.shape, each.dtype, "input") for each in spec.inputs]
    tensors += [
        Stored(each.name, each.shape, each.dtype, "weight", layouts[each.name]) for each in spec.weights
    ]
    lowering = _Lowering(spec, {stored.name: stored for stored in tensors})
    for line in lines:
        lowering.line, lowering.place = line.tensor.name, line.place
        output = Stored(line.tensor.name, line.tensor.shape, line.tensor.dtype, "line")
        lowering.compute(lowering.fold(line.value), output)
    folds = tuple(task for task in lowering.tasks if task.output.role == "fold")
    return Lowered(
        tuple(task for task in lowering.tasks if task.output.role != "fold"), lowering.tensors, folds
    )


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
    tasks, folds = (
        tuple(replace(task, exact=True) for task in each) for each in (lowering.tasks, lowered.folds)
    )
    return Lowered(tasks, tensors, folds)


def _kind(node: Node) -> str:
    if node.op == PATCHES:
        return "window"
    return node.op if node.op in (TENSOR, NUMBER, KERNEL) else OPS[node.op].kind


def _heavy(node: Node) -> Iterator[Node]:
    """The ops that are not elementwise, and that only elementwise ones separate from `node`."""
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

    def fold(self, node: Node) -> Node:
        """`node`, with each batch norm over weights reduced to a stored scale and shift."""
        if node.op == KERNEL:
            return node
        node = replace(node, args=tuple(map(self.fold, node.args)))
        if node.op != "batch_norm":
            return node
        x, mean, variance, gamma, beta, epsilon = node.args
        if any(each.op != TENSOR or self.tensors[each.name].role != "weight" for each in node.args[1:-1]):
            return node

        def vector(op: str, *args: Node) -> Node:
            return Node(op, args, gamma.shape, node.dtype)

        scale = self._stored(
            vector("div", gamma, vector("sqrt", vector("add", variance, epsilon))), role="fold"
        )
        shift = self._stored(vector("sub", beta, vector("mul", mean, scale)), role="fold")
        return replace(node, op="add", args=(replace(node, op="mul", args=(x, scale)), shift))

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
        elif windows := [node for node in whole if _kind(node) == "window"]:
            anchors = {windows[0]: self._window(windows[0])}
        else:
            anchors = {
                node: _substitute(
                    node, {inner: self._stored(inner) for each in node.args for inner in _heavy(each)}
                )
                for node in [node for node in whole if _kind(node) == "row"][:1]
            }
        others = {node: self._stored(node) for node in heavy if node not in anchors}
        return _substitute(value, anchors | others), tuple(dict.fromkeys(anchors.values()))

    def _window(self, node: Node) -> Node:
        """A convolution with a tiled filter is a product: of its pixels, or of a copy of their windows."""
        if node.op not in FORWARD or not self._is_tiled(node.args[1]):
            return replace(node, args=tuple(map(self._stored, node.args)))
        x, w = node.args
        if not geometry(node).is_pointwise:
            shape = (*node.shape[:-1], math.prod(map(int, w.shape[1:])))
            x = Node(PATCHES, (x,), shape, x.dtype, window=node.window)
        return Node("linear", (self._factor(x), w), node.shape, node.dtype)

    def _is_tiled(self, node: Node) -> bool:
        return node.op == TENSOR and self.tensors[node.name].layout == "tiled"

    def _pairs(self, product: Node, other: Node) -> bool:
        return product.args[0] == other.args[0] and self._is_tiled(product.args[1]) == self._is_tiled(
            other.args[1]
        )

    def _factor(self, node: Node) -> Node:
        """An operand of a product, copied to longer rows if its own do not start where TMA can read."""
        awkward = node.dtype.bytes == 2 and int(node.shape[-1]) % ALIGNMENT and not self._is_tiled(node)
        return self._stored(node, "padded" if awkward else "dense")

    def _stored(self, node: Node, layout: str = "dense", role: str = "scratch") -> Node:
        """A tensor that holds `node`'s value, unrounded unless the node is a cast."""
        if node.op == "cast" and node.args[0].op in (TENSOR, KERNEL) and node.args[0].dtype == node.dtype:
            node = node.args[0]
        if node.op == TENSOR and layout == "dense":
            return node
        if (node, layout) not in self._computed:
            scratch = Stored(f"{self.line}.{len(self.tensors)}", node.shape, node.dtype, role, layout)
            self.tensors[scratch.name] = scratch
            self.compute(node, scratch)
            self._computed[node, layout] = scratch.node
        return self._computed[node, layout]
