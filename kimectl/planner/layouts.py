"""The one layout in which the device holds each weight."""

from collections import defaultdict
from collections.abc import Sequence

from kimectl.ops.node import Node
from kimectl.ops.table import OPS
from kimectl.planner import windows
from kimectl.spec.model import Line, Spec


def _wanted(reader: Node, position: int) -> str:
    if reader.op in OPS and OPS[reader.op].kind == "window":
        return windows.weight_layout(reader, position)
    return (
        "tiled" if (reader.op, position, reader.args[position].dtype.bytes) == ("linear", 1, 2) else "dense"
    )


def weight_layouts(spec: Spec, lines: Sequence[Line]) -> dict[str, str]:
    """What all of a weight's readers want, or else dense, which every kernel can read."""
    wishes: defaultdict[str, set[str]] = defaultdict(set)
    for line in lines:
        wishes[line.value.name].add("dense")
        for node in line.value.walk():
            for position, argument in enumerate(node.args):
                wishes[argument.name].add(_wanted(node, position))
    return {
        each.name: wishes[each.name].pop() if len(wishes[each.name]) == 1 else "dense"
        for each in spec.weights
    }
