"""Storing what a kernel must read from memory, in a layout that it can read."""

from kimectl.base.targets import Target
from kimectl.ir import ops
from kimectl.ir.graph import Graph, Rewriter
from kimectl.ir.node import Node
from kimectl.ir.operand import Operand
from kimectl.passes import convolutions, products
from kimectl.spec.model import Spec


def legalise(graph: Graph, spec: Spec, target: Target) -> Graph:
    def rule(rewriter: Rewriter, value: Node, output: Operand) -> Node:
        def legal(node: Node) -> Node:
            if isinstance(node.op, ops.MatrixProduct):
                return products.legal(rewriter, node, spec, target)
            if isinstance(node.op, ops.Convolution):
                return convolutions.legal(rewriter, node, spec)
            if isinstance(node.op, ops.WindowOp) or node.op is ops.KERNEL:
                return node.with_args(*map(rewriter.store, node.args))
            return node

        return value.rewrite(legal)

    return Rewriter(graph, rule).run()
