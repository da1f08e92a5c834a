"""What the checker does to a line for `matmul`'s sake: it moves transposes, and guards `beta * c`."""

from dataclasses import replace

from kimectl.ops.node import KERNEL, NUMBER, TRANSPOSE, Node
from kimectl.ops.shapes import broadcast
from kimectl.ops.table import OPS

_SUMS = ("add", "sub", "neg")


def rewrite(line: Node) -> Node:
    return _guard_terms(_sink_transposes(line), False)


def transposed(node: Node) -> Node:
    """`node` with its last two axes swapped. A vector counts as one row, as it does in broadcasting."""
    if node.is_single:
        return node
    if node.op == TRANSPOSE:
        return node.args[0]
    *batch, rows, columns = (1, *node.shape) if len(node.shape) == 1 else node.shape
    return Node(TRANSPOSE, (node,), (*batch, columns, rows), node.dtype)


def _is_elementwise(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].kind == "elementwise"


def _sink_transposes(node: Node) -> Node:
    """Moves each transpose toward the tensors, but for one that a matmul reads in place."""
    if node.op == KERNEL:
        return node
    if node.op == "matmul":
        return replace(node, args=tuple(map(_sink_within, node.args)))
    node = replace(node, args=tuple(map(_sink_transposes, node.args)))
    return _flipped(node.args[0]) if node.op == TRANSPOSE else node


def _sink_within(factor: Node) -> Node:
    if factor.op == TRANSPOSE:
        return transposed(_sink_transposes(factor.args[0]))
    return _sink_transposes(factor)


def _flipped(node: Node) -> Node:
    """The transpose of `node`, whose own transposes have sunk."""
    whole = transposed(node)
    if node.op == "matmul":
        return replace(node, args=tuple(map(transposed, reversed(node.args))), shape=whole.shape)
    # A batch norm's vectors lie along the last axis.
    if _is_elementwise(node) and node.op != "batch_norm" and len(node.shape) > 1:
        return replace(node, args=tuple(map(_flipped, node.args)), shape=whole.shape)
    return whole


def _holds_matmul(node: Node) -> bool:
    return node.op == "matmul" or (_is_elementwise(node) and any(map(_holds_matmul, node.args)))


def _guard_terms(node: Node, in_sum: bool) -> Node:
    """As in BLAS, a term `beta * c` beside a matmul is zero when beta is, whatever c holds."""
    if node.op == KERNEL:
        return node
    summing = node.op in _SUMS and (in_sum or _holds_matmul(node))
    node = replace(node, args=tuple(_guard_terms(argument, summing) for argument in node.args))
    if summing and len(node.args) == 2:
        left, right = node.args
        return replace(node, args=(_unread(left, right), _unread(right, left)))
    if not in_sum or node.op != "mul" or _holds_matmul(node):
        return node
    beta, c = sorted(node.args, key=lambda factor: (not factor.is_single, factor.op != NUMBER))
    if not beta.is_single or (beta.op == NUMBER and beta.value):
        return node
    return replace(node, op="mul_no_nan", args=(beta, c))


def _unread(term: Node, other: Node) -> Node:
    """Zero in place of `0 * c`, unless the sum takes its shape from c."""
    if term.op != "mul_no_nan" or term.args[0].op != NUMBER or term.args[0].value:
        return term
    return term.args[0] if broadcast(term, other) == other.shape else term
