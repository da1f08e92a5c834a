"""A graph is an ordered list of definitions, each of which reads inputs, weights and earlier results.

In a spec's graph a definition is a line. After the passes it is a launch.
"""

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from kimectl.base.dtypes import DType
from kimectl.base.sizes import format_shape, format_size
from kimectl.ir import ops
from kimectl.ir.node import Node, is_integral, tensor
from kimectl.ir.operand import Layout, Operand, Role

_SYMBOLS = {ops.ADD: "+", ops.SUB: "-", ops.MUL: "*", ops.DIV: "/", ops.BOTH: "&", ops.EITHER: "|"}
_SYMBOLS |= {ops.LESS: "<", ops.LESS_EQUAL: "<=", ops.EQUAL: "==", ops.NOT_EQUAL: "!="}


@dataclass(frozen=True)
class Definition:
    """Each value is rounded once, to the type of its output, and stored there."""

    outputs: tuple[Operand, ...]
    values: tuple[Node, ...]
    line: str  # the line that it computes or helps to; several are joined by commas
    place: str  # such as "mlp.yaml:17", for messages
    fused: tuple[str, ...] = ()  # the lines that it computes on the way, and does not store

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def value(self) -> Node:
        return self.values[0]

    @property
    def name(self) -> str:
        return self.output.buffer

    @property
    def parts(self) -> tuple[Self, ...]:
        """A definition for each output."""
        if len(self.outputs) == 1:
            return (self,)
        pairs = zip(self.outputs, self.values, strict=True)
        return tuple(replace(self, outputs=(output,), values=(value,)) for output, value in pairs)

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(operand for value in self.values for operand in value.operands))

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(operand.buffer for operand in self.operands))

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(output.buffer for output in self.outputs)

    def __str__(self) -> str:
        pairs = zip(self.outputs, self.values, strict=True)
        return " and\n".join(f"{_declaration(output)} = {format_node(value)}" for output, value in pairs)


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Operand, ...]
    weights: tuple[Operand, ...]
    definitions: tuple[Definition, ...]
    outputs: tuple[str, ...]
    state: tuple[Operand, ...] = ()  # as it is when a call starts

    @property
    def buffers(self) -> dict[str, Operand]:
        """Each buffer, seen whole."""
        written = (output for definition in self.definitions for output in definition.outputs)
        return {operand.buffer: operand for operand in (*self.inputs, *self.weights, *self.state, *written)}

    @property
    def versions(self) -> dict[str, str]:
        """Each buffer that an update writes, in their order, with the name of its state tensor."""
        return {out.buffer: out.updates for each in self.definitions for out in each.outputs if out.updates}

    @property
    def last_versions(self) -> dict[str, str]:
        """For each state tensor that a call updates, the line that the call leaves there."""
        return {state: version for version, state in self.versions.items()}

    @property
    def results(self) -> tuple[str, ...]:
        """The buffers that a call must write: its outputs, and the versions of its state."""
        return (*self.outputs, *self.versions)

    def behind(self, names: Iterable[str], known: Collection[str] = ()) -> list[Definition]:
        """The definitions that these buffers need, in order, where those in `known` are given."""
        needed, found = set(names), []
        for definition in reversed(self.definitions):
            if not needed.isdisjoint(definition.writes):
                found.append(definition)
                needed.update(name for name in definition.reads if name not in known)
        return found[::-1]

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Graph":
        """With each operand changed, wherever it is declared, written or read."""

        def changed(definition: Definition) -> Definition:
            values = tuple(value.with_operands(change) for value in definition.values)
            return replace(definition, outputs=tuple(map(change, definition.outputs)), values=values)

        inputs, weights, state = (
            tuple(map(change, each)) for each in (self.inputs, self.weights, self.state)
        )
        return Graph(inputs, weights, tuple(map(changed, self.definitions)), self.outputs, state)

    def live(self) -> "Graph":
        """Without what no output or update needs."""
        return replace(self, definitions=tuple(self.behind(self.results)))

    def __str__(self) -> str:
        rows = [*map(_declaration, (*self.inputs, *self.weights, *self.state)), *map(str, self.definitions)]
        return "\n".join([*rows, f"return {', '.join(self.outputs)}"])


class Rewriter:
    """Makes a graph anew, a definition at a time. A rule may `store` parts of one ahead of it.

    `rule` gives a value as it is to be. It is applied to the graph's own values, and to those that are
    stored too if `recursive`.
    """

    def __init__(
        self, graph: Graph, rule: Callable[["Rewriter", Node, Operand], Node], recursive: bool = False
    ) -> None:
        self._graph, self._rule, self._recursive = graph, rule, recursive
        self._taken = set(graph.buffers)
        self._definitions: list[Definition] = []
        self._stored: dict[tuple[Node, Layout, Role], Node] = {}

    def run(self) -> Graph:
        for definition in self._graph.definitions:
            self.current = definition
            pairs = zip(self.current.values, self.current.outputs, strict=True)
            values = tuple(self._rule(self, unrounded(value, output), output) for value, output in pairs)
            self._definitions.append(replace(self.current, values=values))
            if (output := self.current.output).role == "scratch":  # a later line may need the same
                same = (
                    self.current.value
                    if self.current.value.dtype is output.dtype
                    else rounded(self.current.value, output)
                )
                self._stored.setdefault((same, output.layout, output.role), tensor(output))
        return replace(self._graph, definitions=tuple(self._definitions))

    def store(self, node: Node, layout: Layout = "dense", role: Role = "scratch") -> Node:
        """A tensor that holds `node`'s value, unrounded unless the node is a cast. It is computed once."""
        if (
            node.op is ops.CAST
            and node.args[0].op in (ops.TENSOR, ops.KERNEL)
            and node.args[0].dtype is node.dtype
        ):
            node = node.args[0]
        if node.source and node.source.layout != "view" and layout == "dense":
            return node
        if (key := (node, layout, role)) not in self._stored:
            names = (f"{self.current.line}.{number}" for number in itertools.count(1))
            name = next(name for name in names if name not in self._taken)
            self._taken.add(name)
            output = Operand(name, node.shape, self._holding(node), role, layout)
            value = unrounded(node, output)
            value = self._rule(self, value, output) if self._recursive else value
            self._definitions.append(Definition((output,), (value,), self.current.line, self.current.place))
            self._stored[key] = tensor(output)
        return self._stored[key]

    def _holding(self, node: Node) -> DType:
        """f32 would round the integers on their way to an i32, an i64 or a comparison."""
        counts = self.current.output.dtype in (DType.I32, DType.I64, DType.BOOL)
        exact = counts and node.dtype is DType.F32 and is_integral(node)
        return DType.F64 if exact else node.dtype


def unrounded(value: Node, output: Operand) -> Node:
    """Without a last cast that storing it does anyway."""
    return value.args[0] if value.op is ops.CAST and value.dtype is output.dtype else value


def rounded(value: Node, output: Operand) -> Node:
    """What reading `output` gives once `value` is stored there."""
    exact = (
        value.op in (ops.TENSOR, ops.CAST, ops.KERNEL, ops.EMBEDDING, ops.CONCAT, ops.CONSTANT)
        or not value.dtype.is_float
    )
    return value if exact and value.dtype is output.dtype else ops.cast(value, output.dtype)


def format_node(node: Node, nested: bool = False) -> str:
    """In the spelling of specs, with the options of windows left out."""
    if (view := node.source) and view.layout == "view":
        start = f"{node.name} + {format_size(view.offset)}" if view.offset else node.name
        return f"view({start}, {format_shape(view.shape)}, strides={format_shape(view.strides)})"
    if node.op is ops.TENSOR:
        return node.name
    if node.op is ops.NUMBER:
        return f"{node.value:g}"
    if node.op is ops.TRANSPOSE:
        return f"{format_node(node.args[0], nested=True)}.T"
    if node.op in _SYMBOLS:
        text = f" {_SYMBOLS[node.op]} ".join(format_node(argument, nested=True) for argument in node.args)
        return f"({text})" if nested else text
    arguments = [*map(format_node, node.args), *([str(node.dtype)] if node.op is ops.CAST else [])]
    if isinstance(node.op, ops.FreeView | ops.Across | ops.Remap) or node.op is ops.GATHER or not node.args:
        arguments.append(format_shape(node.axes or node.shape))
    result = f".{node.call.result.name}" if node.call and len(node.call.results) > 1 else ""
    return f"{node.name or node.op.name}({', '.join(arguments)}){result}"


def _declaration(operand: Operand) -> str:
    layout = "" if operand.layout == "dense" else f", {operand.layout}"
    return f"{operand.buffer}: {operand.dtype}{format_shape(operand.shape)} ({operand.role}{layout})"
