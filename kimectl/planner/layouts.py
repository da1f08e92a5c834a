"""The one layout in which the device holds each weight."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kimectl.base.targets import Target
from kimectl.ops.node import TENSOR, TRANSPOSE, Node
from kimectl.ops.table import OPS
from kimectl.planner import products, windows
from kimectl.spec.model import Spec


def _wishes(spec: Spec, target: Target, node: Node, wanted: str = "dense") -> Iterator[tuple[str, str]]:
    """Each tensor that `node` reads, with the layout that its reader would like."""
    if node.op == TENSOR:
        yield node.name, wanted
    kind = OPS[node.op].kind if node.op in OPS and node.op != TRANSPOSE else ""
    for position, argument in enumerate(node.args):
        if kind == "product":
            read = products.read_in_place(node, position, spec, target)
            layout = products.weight_layout(node, position, read, spec.cublaslt)
            yield from _wishes(spec, target, read, layout)
        elif kind == "window":
            yield from _wishes(spec, target, argument, windows.weight_layout(node, position))
        else:
            yield from _wishes(spec, target, argument)


def _granted(wishes: set[str]) -> str:
    if wishes == {"tiled", "filter"}:
        return "filter"
    return next(iter(wishes)) if len(wishes) == 1 else "dense"


def weight_layouts(spec: Spec, target: Target, values: Sequence[Node]) -> dict[str, str]:
    """What all of a weight's readers want, or else dense, which every kernel can read."""
    wishes: defaultdict[str, set[str]] = defaultdict(set)
    for value in values:
        for name, wanted in _wishes(spec, target, value):
            wishes[name].add(wanted)
    layouts = {each.name: _granted(wishes[each.name]) for each in spec.weights if not each.quantization}

    # The matrices of a ragged product are all tiled, or none is.
    lists = [node.args[1:-1] for value in values for node in value.walk() if node.op == "ragged_linear"]
    while mixed := [each for each in lists if len({layouts.get(w.name) == "tiled" for w in each}) > 1]:
        layouts |= {w.name: "dense" for each in mixed for w in each if w.name in layouts}
    return layouts | {each.name: "blocks" for each in spec.weights if each.quantization}
