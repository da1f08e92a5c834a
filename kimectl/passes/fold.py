"""Moving the work on weights alone from each call to the load and each refit.

The device holds a fold beside its weights. A quantised weight is never folded, since it is meant to stay
small, and neither is a user's kernel.
"""

from dataclasses import replace

from kimectl.base.targets import Target
from kimectl.ir import ops
from kimectl.ir.graph import Graph, Rewriter, rounded
from kimectl.ir.node import Node
from kimectl.ir.operand import Operand
from kimectl.spec.model import Spec


def fold(graph: Graph, spec: Spec, target: Target) -> Graph:
    constant = {weight.buffer for weight in graph.weights if not weight.quantization}

    def is_constant(node: Node) -> bool:
        made = bool(node.operands) or any(isinstance(each.op, ops.Lookup) for each in node.walk())
        given = made and all(each.buffer in constant for each in node.operands)
        # A weight that is broadcast over a bucketed batch has no size until the call.
        return given and node.op is not ops.KERNEL and _has_fixed_sizes(node)

    folded, results = set(), set(graph.results)
    for definition in graph.definitions:
        if is_constant(definition.value) and definition.name not in results:
            constant.add(definition.name)
            folded.add(definition.name)
    hoisted: dict[Node, Node] = {}

    def hoist(rewriter: Rewriter, node: Node) -> Node:
        """Reading a tensor through a cast costs no more than reading a fold."""
        if node.op in (ops.TENSOR, ops.CONSTANT, ops.ARANGE) or (
            node.op is ops.CAST and node.args[0].op is ops.TENSOR
        ):
            return node
        if is_constant(node):
            if node not in hoisted:
                hoisted[node] = rewriter.store(node.substitute(hoisted), role="fold")
            return hoisted[node]
        if node.op is ops.BATCH_NORM and all(map(is_constant, node.args[1:-1])):
            return hoist(rewriter, _scale_and_shift(node))
        if isinstance(node.op, ops.Elementwise | ops.RowOp):
            return node.with_args(*(hoist(rewriter, argument) for argument in node.args))
        return node

    def rule(rewriter: Rewriter, value: Node, output: Operand) -> Node:
        if output.role == "fold":
            return value
        is_work = value.op is not ops.TENSOR and is_constant(value)
        return hoist(rewriter, rounded(value, output) if is_work else value)

    graph = graph.with_operands(lambda each: replace(each, role="fold") if each.buffer in folded else each)
    return Rewriter(graph, rule).run()


def _has_fixed_sizes(node: Node) -> bool:
    sizes = [size for each in node.walk() for size in (*each.shape, *ops.starts(each))]
    sizes += [each.offset for each in node.operands]
    return all(isinstance(size, int) for size in sizes)


def _scale_and_shift(norm: Node) -> Node:
    x, mean, variance, gamma, beta, epsilon = norm.args

    def vector(op: ops.Elementwise, *args: Node) -> Node:
        return Node(op, args, gamma.shape, norm.dtype)

    scale = vector(ops.DIV, gamma, vector(ops.SQRT, vector(ops.ADD, variance, epsilon)))
    shift = vector(ops.SUB, beta, vector(ops.MUL, mean, scale))
    return replace(norm, op=ops.ADD, args=(replace(norm, op=ops.MUL, args=(x, scale)), shift))
