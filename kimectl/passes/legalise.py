"""Storing what a kernel must read from memory, in a layout that it can read."""

from dataclasses import replace

from kimectl.base.sizes import divisor, product
from kimectl.base.targets import Target
from kimectl.ir import ops
from kimectl.ir.graph import Graph, Rewriter
from kimectl.ir.node import Node
from kimectl.ir.operand import ACCESS_BYTES, Operand
from kimectl.passes import convolutions, group_norm, products
from kimectl.spec.model import Spec

_MOST_TERMS = 1024  # which a block of the family `across` loads all at once


def legalise(graph: Graph, spec: Spec, target: Target) -> Graph:
    def rule(rewriter: Rewriter, value: Node, output: Operand) -> Node:
        def in_memory(node: Node, is_readable: bool = True) -> Node:
            return node if node.source and is_readable else rewriter.store(node)

        def legal(node: Node) -> Node:
            if isinstance(node.op, ops.MatrixProduct):
                return products.legal(rewriter, node, spec, target)
            if isinstance(node.op, ops.Convolution):
                copied = (rewriter.store(each) if each.source else each for each in node.args)
                return convolutions.legal(rewriter, node.with_args(*copied), spec)
            if isinstance(node.op, ops.Across):
                return _in_two_steps(node)
            if node.op is ops.GROUP_NORM:
                return group_norm.legal(rewriter, node)
            if isinstance(node.op, ops.WindowOp) or node.op in (ops.KERNEL, ops.SAMPLE, ops.COMBINE):
                return node.with_args(*map(rewriter.store, node.args))
            if isinstance(node.op, ops.Routing):
                return node.with_args(*map(rewriter.store, node.args))
            if node.op is ops.ATTENTION or isinstance(node.op, ops.CacheOp):
                given = ops.attention_operands(node).items()
                return node.with_args(
                    *(in_memory(each, _attention_reads(name, each)) for name, each in given)
                )
            if isinstance(node.op, ops.Pooling):
                return node.with_args(in_memory(node.args[0]), rewriter.store(node.args[1]))
            if node.op is ops.EMBEDDING and ops.is_index(ids := node.args[0]):
                return node.with_args(ids, in_memory(node.args[1], _has_rows(node.args[1])))
            if isinstance(node.op, ops.Lookup):
                values = node.op.values(node)
                return node.with_args(
                    *(in_memory(each, each not in values or _has_rows(each)) for each in node.args)
                )
            return node

        return value.rewrite(legal)

    return Rewriter(graph, rule).run()


def _in_two_steps(node: Node) -> Node:
    """One block computes each result, so a long reduction over several axes first takes its last alone."""
    (x,), last = node.args, node.axes[-1]
    count = product(x.shape[axis] for axis in node.axes)
    if not isinstance(count, int) or count <= _MOST_TERMS or x.shape[last] in (1, count):
        return node
    return node.with_args(replace(node, shape=(*x.shape[:last], 1, *x.shape[last + 1 :]), axes=(last,)))


def _has_rows(node: Node) -> bool:
    return bool(node.source and node.source.has_whole_rows)


def _attention_reads(name: str, node: Node) -> bool:
    """Whether it can read this operand where it lies. Its heads must start on 16 bytes, as TMA's rows do."""
    if not (view := node.source) or view.layout != "view" or name in ("bias", "mask"):
        return True
    is_even = divisor(view.offset, *view.strides[:-1]) * view.dtype.bytes % ACCESS_BYTES == 0
    return name in ("q", "k", "v") and view.strides[-1] == 1 and is_even and 0 not in view.strides
