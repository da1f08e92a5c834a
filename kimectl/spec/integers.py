"""Arithmetic on integers alone, which is exact."""

from kimectl.ops.node import KERNEL, NUMBER, TENSOR, TRANSPOSE, Node

# The ops that give integers when they are given integers.
_CLOSED = frozenset(
    ("add", "sub", "mul", "mul_no_nan", "neg", "abs", "relu", "clamp", "sum", "amax", "max_pool2d")
) | {"linear", "matmul", "grouped_linear", "ragged_linear", TRANSPOSE, "channels_last"}


def is_integral(node: Node) -> bool:
    """Whether no step on the way to its value has a fraction to round."""
    if node.op == NUMBER:
        return node.value.is_integer() or abs(node.value) == float("inf")  # as clamp's open end is
    if node.op == TENSOR:
        return not node.dtype.is_float
    if node.op in ("cast", KERNEL):
        return not node.dtype.is_float and is_integral(node.reference or node.args[0])
    return node.op in _CLOSED and all(map(is_integral, node.args))
