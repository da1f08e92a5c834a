"""`experts`, written out in the ops of ir/ops/routing.py and three grouped products."""

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import canonical, format_shape
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.ir.ops.products import MOST_GROUPS
from kimectl.spec.operands import with_stored_operands

_MOST_CHOICES = 32  # a lane of a warp holds each


def mixture(x: Node, scores: Node, matrices: list[Node], top_k: object, normalize: bool, real: DType) -> Node:
    """Of stored operands. Each expert's hidden row and its result are rounded to x's type."""
    gate, up, down = matrices
    if len(gate.shape) != 3 or not all(isinstance(extent, int) for extent in gate.shape):
        raise InputError(f"gate must be [experts, inner, hidden], all fixed, but it is {gate.description}")
    (count, inner, hidden), tokens = gate.shape, x.shape[0] if len(x.shape) == 2 else "tokens"
    assert isinstance(count, int)
    shapes = (tokens, hidden), (tokens, count), gate.shape, (count, hidden, inner)
    for name, each, shape in zip(("x", "scores", "up", "down"), (x, scores, up, down), shapes, strict=True):
        if each.shape != shape:
            raise InputError(
                f"{name} must be {format_shape(shape)} to match {gate.description}, "
                f"but it is {each.description}"
            )
    if count > MOST_GROUPS:
        raise InputError(f"{gate.description} has {count} experts, past the limit of {MOST_GROUPS}")
    if not isinstance(top_k, int) or not 1 <= top_k <= min(count, _MOST_CHOICES):
        raise InputError(f"top_k must be 1 to {min(count, _MOST_CHOICES)}, but it is {top_k}")
    options, rows = ops.Mixture(count, top_k, normalize), canonical(("*", tokens, top_k))

    chosen = Node(ops.TOP_EXPERTS, (scores,), (tokens, top_k), DType.I32, options=options)
    weights = Node(ops.TOP_WEIGHTS, (scores,), chosen.shape, real, options=options)
    ends = Node(ops.EXPERT_ENDS, (chosen,), (count,), DType.I32, options=options)
    places = Node(ops.SORTED_PLACES, (chosen,), chosen.shape, DType.I32, options=options)
    copies = Node(ops.SORTED_ROWS, (chosen, x), (rows, hidden), x.dtype, options=options)

    def product(given: Node, w: Node) -> Node:
        return with_stored_operands(
            Node(ops.GROUPED_LINEAR, (given, w, ends), (rows, w.shape[1]), real), x.dtype
        )

    opened = Node(ops.SILU, (product(copies, gate),), (rows, inner), real)
    gated = Node(ops.MUL, (opened, product(copies, up)), opened.shape, real)
    return Node(
        ops.COMBINE, (ops.cast(product(gated, down), x.dtype), ops.cast(weights, real), places), x.shape, real
    )
