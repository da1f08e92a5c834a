"""How convolutions and poolings become tasks, and the layouts that they want of their filters."""

import math
from dataclasses import replace

from kimectl.families.task import ALIGNMENT
from kimectl.families.window import FORWARD, PATCHES, geometry
from kimectl.ops.node import TENSOR, Node
from kimectl.planner.store import Store

# Each tap takes 64 channels of the main loop, so with fewer than these most of its work would be on zeros.
_FEWEST_GATHERED_CHANNELS = 16


def weight_layout(reader: Node, position: int) -> str:
    """The layout in which `reader` would like a weight that is its argument at `position`."""
    if position != 1 or reader.op not in FORWARD or reader.args[1].dtype.bytes != 2:
        return "dense"
    shape = geometry(reader)
    if shape.window.groups > 1:
        return "dense"
    gathered = (
        shape.channels % ALIGNMENT == 0 and shape.channels >= _FEWEST_GATHERED_CHANNELS and shape.fits_tma
    )
    return "filter" if gathered and not shape.is_pointwise else "tiled"


def rewrite(store: Store, node: Node) -> Node:
    """`node`, reduced to a stored scale and shift if it is a batch norm over weights."""
    if node.op != "batch_norm":
        return node
    x, mean, variance, gamma, beta, epsilon = node.args
    if any(each.op != TENSOR or store.tensors[each.name].role != "weight" for each in node.args[1:-1]):
        return node

    def vector(op: str, *args: Node) -> Node:
        return Node(op, args, gamma.shape, node.dtype)

    scale = store.stored(vector("div", gamma, vector("sqrt", vector("add", variance, epsilon))), role="fold")
    shift = store.stored(vector("sub", beta, vector("mul", mean, scale)), role="fold")
    return replace(node, op="add", args=(replace(node, op="mul", args=(x, scale)), shift))


def anchor(store: Store, node: Node) -> Node:
    """A convolution with a tiled filter is a product: of its pixels, or of a copy of their windows."""
    w = node.args[-1]
    if node.op not in FORWARD or w.op != TENSOR or store.tensors[w.name].layout != "tiled":
        return replace(node, args=tuple(map(store.stored, node.args)))
    x = node.args[0]
    if not geometry(node).is_pointwise:
        shape = (*node.shape[:-1], math.prod(map(int, w.shape[1:])))
        x = Node(PATCHES, (x,), shape, x.dtype, window=node.window)
    return Node("linear", (store.factor(x), w), node.shape, node.dtype)
