"""The one layout in which the device holds each weight."""

from collections import defaultdict
from collections.abc import Sequence

from kimectl.families.task import ALIGNMENT
from kimectl.families.window import FORWARD, geometry
from kimectl.ops.node import Node
from kimectl.spec.model import Line, Spec

# Each tap takes 64 channels of the main loop, so with fewer than these most of its work would be on zeros.
_FEWEST_GATHERED_CHANNELS = 16


def _wanted(reader: Node, position: int) -> str:
    if position != 1 or reader.args[1].dtype.bytes != 2:
        return "dense"
    if reader.op not in FORWARD:
        return "tiled" if reader.op == "linear" else "dense"
    shape = geometry(reader)
    if shape.window.groups > 1:
        return "dense"
    gathered = (
        shape.channels % ALIGNMENT == 0 and shape.channels >= _FEWEST_GATHERED_CHANNELS and shape.fits_tma
    )
    return "filter" if gathered and not shape.is_pointwise else "tiled"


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
