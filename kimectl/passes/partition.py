"""Cutting definitions until one launch can compute each.

A launch has at most one op that is not elementwise, its anchor, or else two products of the same x.
"""

from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.targets import Target
from kimectl.families.table import ranked_choices
from kimectl.families.task import Task, heavy_nodes
from kimectl.ir import ops
from kimectl.ir.graph import Graph, Rewriter
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.spec.model import Spec


def partition(graph: Graph, spec: Spec, target: Target) -> Graph:
    return Rewriter(graph, _cut, recursive=True).run()


def choose_anchors(value: Node) -> list[Node]:
    """Of the ops in `value` that are not elementwise, those that its own launch is to compute."""
    heavy = [
        node
        for node in heavy_nodes(value)
        if node.op is not ops.KERNEL and (node is value or not isinstance(node.op, ops.Standalone))
    ]
    whole = [node for node in heavy if node.shape == value.shape] or [
        node for node in heavy if _is_spread(node, value)
    ]
    for first in whole:
        if len(twins := [node for node in whole if _are_twins(first, node)]) > 1:
            return twins[:2]
    return sorted(whole, key=lambda node: node.op.precedence)[:1]


def _is_spread(node: Node, value: Node) -> bool:
    """Whether it is a reduction whose result for each row of `value` is broadcast back along that row."""
    along_rows = (
        isinstance(node.op, ops.Reduction) and node.op is not ops.ARGMAX and node.args[0].shape == value.shape
    )
    return along_rows and node.shape == (*value.shape[:-1], 1)


def _are_twins(first: Node, second: Node) -> bool:
    """Whether they are products that differ only in w, and lay it out alike."""

    def form(product: Node) -> tuple[object, ...]:
        x, w, *rest = product.args
        return product.tf32, x, w.dtype, w.operand.is_packed, w.operand.quantization, *rest

    return (
        first.op is second.op and first.op in (ops.LINEAR, ops.GROUPED_LINEAR) and form(first) == form(second)
    )


def _cut(rewriter: Rewriter, value: Node, output: Operand) -> Node:
    if value.op is ops.KERNEL and value.dtype is output.dtype and output.layout == "dense":
        return value
    kept = {node: _over_tensors(rewriter, node) for node in choose_anchors(value)}
    others = {node: _beside(rewriter, node) for node in heavy_nodes(value) if node not in kept}
    if any(not isinstance(anchor.op, ops.RowOp) for anchor in kept):
        others |= {
            node: rewriter.store(ops.cast(node, DType.F64) if node.source else node)
            for node in lookups(value)
        }
    if isinstance(value.op, ops.Standalone) and not _can_write(value, output):
        return rewriter.store(value)
    return value.substitute(kept | others)


def _can_write(value: Node, output: Operand) -> bool:
    """Of the standalone ops, only attention can round its result to another type."""
    attends = value.op in ops.ATTENTIONS
    rounds = attends and output.dtype.is_float and not output.dtype.is_fp8
    return output.layout == "dense" and (rounds or output.dtype is value.dtype)


def lookups(value: Node) -> list[Node]:
    """Those that `value` reads itself, and its i64 tensors, whose values are checked as they are read.

    Only the kernels of rows and of elementwise work read them, as only those keep to a call's true rows.
    """
    if isinstance(value.op, ops.Elementwise):
        return [node for argument in value.args for node in lookups(argument)]
    return [value] if isinstance(value.op, ops.Lookup) or (value.source and value.dtype is DType.I64) else []


def _over_tensors(rewriter: Rewriter, anchor: Node) -> Node:
    """Products and windows are so already."""
    if anchor.op is ops.TRANSPOSE:
        return anchor.with_args(rewriter.store(anchor.args[0]))
    if isinstance(anchor.op, ops.RowOp):
        return anchor.substitute(
            {inner: rewriter.store(inner) for each in anchor.args for inner in heavy_nodes(each)}
        )
    return anchor


def _beside(rewriter: Rewriter, node: Node) -> Node:
    """A tensor for `node`. A vector's transpose is the same memory."""
    source = node.args[0].source if node.op is ops.TRANSPOSE else None
    if source and source.layout == "dense" and 1 in node.shape[-2:]:
        return tensor(replace(source, shape=node.shape))
    return rewriter.store(node)


def _stored_ids(rewriter: Rewriter, ids: Node) -> Node:
    """They are computed as a column, since a launch looks up one id for each of its rows."""

    def column(node: Node) -> Node:
        shape = (*node.shape, 1)
        if source := node.source:
            return tensor(replace(source, shape=shape, strides=source.strides and (*source.strides, 1)))
        args = node.args if node.op is ops.EMBEDDING else tuple(map(column, node.args))
        return replace(node, args=args, shape=shape) if args else node

    if ids.source:
        return rewriter.store(ids)
    return tensor(replace(rewriter.store(column(ids)).operand, shape=ids.shape))


def expand_quantized(graph: Graph, spec: Spec, target: Target) -> Graph:
    """Writes quantised weights out in full for each launch that no family can do with them as they are.

    An embedding writes out only the rows that it takes.
    """

    def rule(rewriter: Rewriter, value: Node, output: Operand) -> Node:
        def rows_alone(node: Node) -> Node:
            if node.op is not ops.EMBEDDING or not node.args[1].operand.quantization:
                return node
            ids, table = node.args
            return rewriter.store(
                Node(ops.DEQUANTIZE, (table, _stored_ids(rewriter, ids)), node.shape, node.dtype)
            )

        task = Task.of(rewriter.current, spec)
        if not any(operand.quantization for operand in value.operands) or all(
            ranked_choices(task, dims, target) for dims in spec.buckets
        ):
            return value
        value = value.rewrite(rows_alone)
        small = [tensor(operand) for operand in value.operands if operand.quantization]
        return value.substitute(
            {w: rewriter.store(Node(ops.DEQUANTIZE, (w,), w.shape, w.dtype)) for w in small}
        )

    return Rewriter(graph, rule).run()
