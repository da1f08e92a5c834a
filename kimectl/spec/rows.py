"""Whether the rows along a bucketed dim are independent, so that several sequences can run as one."""

from collections.abc import Iterator

from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.spec.model import Spec


def row_dependence(spec: Spec, dim: str) -> str:
    """Why an entry along `dim` may not give the same result in other company. Empty if it provably does."""
    for line in spec.lines:
        if any(_mixes(node, dim) for node in _nodes(line.value)):
            return f"the line '{line.name}' makes its rows depend on each other or on their order"
    for output in spec.outputs:
        if dim in output.shape[1:]:
            return f"the output '{output.name}' does not have it as its first axis"
    return ""


def _nodes(root: Node) -> Iterator[Node]:
    """A user's kernel is known by its reference."""
    for node in root.walk():
        yield from _nodes(node.reference) if node.reference else (node,)


def _mixes(node: Node, dim: str) -> bool:
    """An op either carries the dim as one axis from its operands to its result, or combines along it."""
    if node.shape.count(dim) > 1:
        return True
    if not any(dim in argument.shape for argument in node.args):
        return False
    if node.op is ops.SOFTMAX and node.shape[-1] == dim:
        return True
    return dim not in node.shape or isinstance(node.op, ops.Grouped)
