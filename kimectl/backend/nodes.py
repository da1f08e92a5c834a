"""Reading FX nodes and their example values.

Comparing a symbolic size would add a guard to the graph, so sizes are read only as expressions, or as the
numbers that they were in the call that was traced.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from kimectl.backend.report import Op
from kimectl.importers.exported.graphs import op_name, place_of

Node: TypeAlias = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: Node) -> Any:
    return node.meta.get("val")


def tensors_of(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(each)]


def is_pick(node: Node) -> bool:
    """Whether it takes one of an op's several results."""
    return node.target is operator.getitem


def argument(node: Node, name: str) -> Any:
    """By its name in the op's schema. None if it was not given."""
    schema = getattr(node.target, "_schema", None)
    names = [each.name for each in schema.arguments] if schema else []
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(name)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def described(node: Node, why: str = "") -> Op:
    return Op(op_name(node), place_of(node), why)


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def symbol_of(size: Any) -> Any:
    """None unless the size is one symbol."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def symbols_in(value: Any) -> set[Any]:
    """Of a number, of a tensor's shape, or of a list of those."""
    if isinstance(value, list | tuple):
        return set[Any]().union(*map(symbols_in, value))
    if torch.is_tensor(value):
        return symbols_in(list(value.shape))
    return set(value.node.expr.free_symbols) if isinstance(value, SYMBOLIC) else set()


def has_plain_axes(tensor: Any) -> bool:
    """Whether each axis is a number or one symbol, as those of a plan's input must be."""
    return all(symbol_of(size) is not None or not symbols_in(size) for size in tensor.shape)


def factor_symbols(size: Any) -> list[Any]:
    """Its symbols, if it is their product with a number, as flattened tokens are. Otherwise none."""
    if not isinstance(size, torch.SymInt):
        return []
    factors = size.node.expr.args if size.node.expr.is_Mul else [size.node.expr]
    symbols = [each for each in factors if not each.is_Integer]
    return symbols if all(each.is_Symbol for each in symbols) else []


def traced_size(size: Any) -> Any:
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def dense_order(tensor: Any) -> tuple[int, ...] | None:
    """Its axes from the outermost in memory to the innermost. None if it has gaps, or repeats elements."""
    shape, strides = list(map(traced_size, tensor.shape)), list(map(traced_size, tensor.stride()))
    if None in shape or None in strides:
        return None
    moving = sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -strides[axis])
    rest = iter(moving)
    order = tuple(axis if size == 1 else next(rest) for axis, size in enumerate(shape))
    dense = dense_strides(shape, order)
    return order if all(strides[axis] == dense[axis] for axis in moving) else None


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


def _changes_nothing(node: Node) -> bool:
    """Whether it is an `as_strided` that sets only the strides of axes of size 1, as after a pooling."""

    def layout(tensor: Any) -> list[Any]:
        shape = list(map(expression, tensor.shape))
        strides = [
            expression(stride) for size, stride in zip(shape, tensor.stride(), strict=True) if size != 1
        ]
        return [shape, strides, expression(tensor.storage_offset())]

    return op_name(node) == "aten.as_strided" and layout(example(node)) == layout(example(node.args[0]))


def subgraph(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]
) -> tuple[Any, dict[Node, Node]]:
    """A module of its own, and each node's copy in it."""
    graph, copies = torch.fx.Graph(), {}
    for index, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{index}")
        copies[node].meta["val"] = example(node)
    for node in nodes:
        if _changes_nothing(node):
            copies[node] = graph.call_function(torch.ops.aten.alias.default, (copies[node.args[0]],))
            copies[node].meta = dict(node.meta)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return torch.fx.GraphModule(torch.nn.Module(), graph), copies
