"""Cutting a value into tasks, with as much of it fused as a kernel can take."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, Size
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import formula_operands
from kimectl.families.quantized import DEQUANTIZE
from kimectl.families.stored import Stored
from kimectl.families.table import ranked_choices
from kimectl.families.task import Task
from kimectl.ops.node import KERNEL, NUMBER, TENSOR, TRANSPOSE, Node
from kimectl.ops.table import OPS, REDUCTIONS, is_integral
from kimectl.planner import products, windows
from kimectl.spec.model import Spec


def _kind(node: Node) -> str:
    """The ops that only the planner makes belong to convolutions, but for DEQUANTIZE, which is like them."""
    if node.op in (TENSOR, NUMBER, KERNEL):
        return node.op
    return OPS[node.op].kind if node.op in OPS else "window"


def _heavy(node: Node) -> Iterator[Node]:
    """The ops that are not elementwise, and that only elementwise ones separate from `node`."""
    if _kind(node) == "elementwise":
        for argument in node.args:
            yield from _heavy(argument)
    elif node.args or node.op == KERNEL:
        yield node


def _spread(heavy: list[Node], value: Node) -> list[Node]:
    """The reductions whose result for each row of `value` is broadcast back along that row."""
    return [
        node
        for node in heavy
        if node.op in REDUCTIONS
        and node.args[0].shape == value.shape
        and node.shape == (*value.shape[:-1], 1)
    ]


class Fusion:
    """Collects the tasks and tensors of a spec's lines. To the rules of each kind of op it is a Store."""

    def __init__(self, spec: Spec, target: Target, tensors: dict[str, Stored]) -> None:
        self.spec, self.target, self.tensors = spec, target, tensors
        self.tasks: list[Task] = []
        self.line = self.place = ""
        self.is_i32 = False  # of the line
        self._computed: dict[tuple[Node, str, str], Node] = {}
        self._folding = False
        self._views: dict[Node, Stored] = {}

    def rewrite(self, node: Node) -> Node:
        if node.op == KERNEL:
            return node
        return windows.rewrite(self, replace(node, args=tuple(map(self.rewrite, node.args))))

    def compute(self, value: Node, output: Stored) -> None:
        if value.op == "cast" and value.dtype == output.dtype:
            value = value.args[0]  # storing it rounds it
        if value.op == KERNEL and value.dtype == output.dtype and output.layout == "dense":
            stored = {argument: self.stored(argument) for argument in value.args}
            assert value.reference
            value = replace(value.substitute(stored), reference=value.reference.substitute(stored))
            anchors: tuple[Node, ...] = (value,)
        else:
            value, anchors = self._fuse(value)
        task = self._task(value, anchors, output)
        if undecoded := self._undecoded(task):
            dense = {node: self._expanded(node) for node in undecoded}
            value, *rest = (node.substitute(dense) for node in (value, *anchors))
            if value.reference:
                value = rest[0] = replace(value, reference=value.reference.substitute(dense))
            task = self._task(value, tuple(rest), output)
        self.tensors[output.name] = output
        self.tasks.append(task)

    def _task(self, value: Node, anchors: tuple[Node, ...], output: Stored) -> Task:
        operands = {node.name: self._read(node) for node in value.walk() if node.op == TENSOR}
        kernel = self.spec.kernels[value.name] if value.op == KERNEL else None
        invariant = self.spec.batch_invariant
        return Task(self.line, self.place, value, anchors, output, operands, invariant, kernel=kernel)

    def _undecoded(self, task: Task) -> list[Node]:
        """The quantised weights of `task`, unless a family on this target can read them as they are."""
        small = [stored for stored in task.operands.values() if stored.quantization]
        if not small or task.op == DEQUANTIZE:
            return []
        only_w = task.op == "linear" and {task.factors[0], *formula_operands(task)}.isdisjoint(small)
        if only_w and all(ranked_choices(task, dims, self.target) for dims in self.spec.buckets):
            return []
        return [stored.node for stored in small]

    def _expanded(self, node: Node) -> Node:
        if not self.tensors[node.name].quantization:
            return node
        return self.stored(Node(DEQUANTIZE, (node,), node.shape, node.dtype))

    def _fuse(self, value: Node) -> tuple[Node, tuple[Node, ...]]:
        """`value` and its anchors, once all else in it that is not elementwise has been given a task."""
        heavy = list(dict.fromkeys(_heavy(value)))
        anchors = self._anchors(
            [node for node in heavy if node.shape == value.shape] or _spread(heavy, value)
        )
        others = {node: self._beside(node, value) for node in heavy if node not in anchors}
        return value.substitute(anchors | others), tuple(dict.fromkeys(anchors.values()))

    def _anchors(self, whole: list[Node]) -> dict[Node, Node]:
        """The ops among `whole` that the launch computes itself, and what each becomes."""
        if found := [node for node in whole if _kind(node) == "product"]:
            groups = ([node for node in found if products.are_twins(self, node, first)] for first in found)
            twins = next((group for group in groups if len(group) > 1), found[:1])
            return {node: products.anchor(self, node) for node in twins[:2]}
        if not (found := [node for node in whole if node.op != KERNEL]):
            return {}
        node = min(found, key=lambda each: (each.op == TRANSPOSE, _kind(each) == "row"))
        if node.op in (TRANSPOSE, DEQUANTIZE):
            return {node: replace(node, args=(self.stored(node.args[0]),))}
        if _kind(node) == "window":
            return {node: windows.anchor(self, node)}
        inside = {inner: self.stored(inner) for each in node.args for inner in _heavy(each)}
        return {node: node.substitute(inside)}

    def _beside(self, node: Node, value: Node) -> Node:
        """A tensor for `node`, which `value` reads. A vector's transpose is the same memory."""
        if node.op == TRANSPOSE and node.args[0].op == TENSOR and 1 in node.shape[-2:]:
            uses = Counter(value.walk())
            if uses[node] == uses[node.args[0]]:
                return self.view(node.args[0], node.shape, "dense")
        return self.stored(node)

    def _read(self, tensor: Node) -> Stored:
        return self._views.get(tensor) or self.tensors[tensor.name]

    def view(self, node: Node, shape: Shape, layout: str, strides: tuple[Size, ...] = ()) -> Node:
        seen = replace(self.tensors[self._expanded(node).name], shape=shape, layout=layout, strides=strides)
        self._views[seen.node] = seen
        return seen.node

    def factor(self, node: Node, role: str = "scratch") -> Node:
        held = self._read(node) if node.op == TENSOR else Stored("", node.shape, node.dtype, "scratch")
        return self.stored(node, "dense" if held.is_aligned else "padded", role)

    def stored(self, node: Node, layout: str = "dense", role: str = "scratch") -> Node:
        if node.op == "cast" and node.args[0].op in (TENSOR, KERNEL) and node.args[0].dtype == node.dtype:
            node = node.args[0]
        if node.op == TENSOR and layout == "dense":
            return node
        # Folds run before any launch, so all that one reads must be a fold too.
        role, outer = "fold" if self._folding else role, self._folding
        if (node, layout, role) not in self._computed:
            # f32 would round the integers on their way to an i32.
            dtype = DType.F64 if self.is_i32 and node.dtype is DType.F32 and is_integral(node) else node.dtype
            scratch = Stored(f"{self.line}.{len(self.tensors)}", node.shape, dtype, role, layout)
            self.tensors[scratch.name], self._folding = scratch, role == "fold"
            self.compute(node, scratch)
            self._computed[node, layout, role], self._folding = scratch.node, outer
        return self._computed[node, layout, role]
