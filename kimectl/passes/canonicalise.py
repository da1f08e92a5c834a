"""Giving each computation one spelling, which the later passes and the families can rely on."""

from dataclasses import replace

from kimectl.base.targets import Target
from kimectl.ir import ops
from kimectl.ir.graph import Graph, unrounded
from kimectl.ir.node import Node, tensor
from kimectl.ir.ops import transposed
from kimectl.ir.ops.elementwise import broadcast
from kimectl.passes.products import plain_form
from kimectl.spec.model import Spec


def canonicalise(graph: Graph, spec: Spec, target: Target) -> Graph:
    """Drops what no output needs, reads renamed and transposed tensors in place, and simplifies."""
    views: dict[Node, Node] = {}
    definitions, results = [], set(graph.results)
    for definition in graph.live().definitions:
        output = definition.output
        value = unrounded(simplified(definition.value.substitute(views)), output)
        source = ops.untransposed(value)
        if source.op is ops.TENSOR and source.dtype is output.dtype and output.buffer not in results:
            views[tensor(output)] = value
        else:
            value = value.rewrite(lambda node: plain_form(node, target))
            definitions.append(replace(definition, values=(value,)))
    return replace(graph, definitions=tuple(definitions)).live()


def simplified(value: Node) -> Node:
    """With its transposes moved toward the tensors, and without the terms that are multiplied by zero."""
    return _sink_transposes(value).rewrite(_drop_zero_terms)


def _sink_transposes(node: Node) -> Node:
    """A matmul reads a transpose in place, so one that is its operand stays."""
    if node.op is ops.MATMUL:
        return node.with_args(*map(_sink_within, node.args))
    node = node.with_args(*map(_sink_transposes, node.args))
    return _flipped(node.args[0]) if node.op is ops.TRANSPOSE else node


def _sink_within(factor: Node) -> Node:
    if factor.op is ops.TRANSPOSE:
        return transposed(_sink_transposes(factor.args[0]))
    return _sink_transposes(factor)


def _flipped(node: Node) -> Node:
    """The transpose of `node`, whose own transposes have sunk."""
    whole = transposed(node)
    if node.op is ops.MATMUL:
        return replace(node, args=tuple(map(transposed, reversed(node.args))), shape=whole.shape)
    if ops.commutes_with_transpose(node):
        return replace(node, args=tuple(map(_flipped, node.args)), shape=whole.shape)
    return whole


def _drop_zero_terms(node: Node) -> Node:
    if node.op not in (ops.ADD, ops.SUB):
        return node
    left, right = node.args
    return node.with_args(_unread(left, right), _unread(right, left))


def _unread(term: Node, other: Node) -> Node:
    """Zero in place of `mul_no_nan(0, c)`, unless the sum takes its shape from c."""
    if term.op is not ops.MUL_NO_NAN or term.args[0].op is not ops.NUMBER or term.args[0].value:
        return term
    return term.args[0] if other.operands and broadcast(term, other) == other.shape else term
