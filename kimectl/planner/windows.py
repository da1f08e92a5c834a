"""How convolutions and poolings become tasks, and the layouts that they want of their filters."""

import math
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, ceil_div, evaluate, product, round_up
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.families.stored import ALIGNMENT, TILE_COLUMNS
from kimectl.families.window import (
    FORWARD,
    PAD_CHANNELS,
    PART_STEP,
    REPACK_FILTER,
    SPACE_TO_DEPTH,
    SUM_PARTS,
    WGRAD_PARTS,
    geometry,
    part_pixels,
)
from kimectl.ops.node import TENSOR, Node, Window
from kimectl.planner.store import Store
from kimectl.planner.strips import Strips, aligned_image, strips_for, strips_image

# A repacked weight up to this size is kept. A larger one is repacked by each call, and so is held only once.
_LARGEST_FOLD_BYTES = 1 << 20
_FEWEST_PART_STEPS = 4


def weight_layout(reader: Node, position: int) -> str:
    """The layout in which `reader` would like a weight that is its argument at `position`."""
    if position != 1 or not _suits_tensor_cores(reader) or reader.op.endswith("_wgrad"):
        return "dense"
    shape = geometry(reader)
    if reader.op not in FORWARD:
        return "dense" if shape.filters % ALIGNMENT else "filter"
    return "tiled" if shape.is_pointwise else "dense" if strips_for(shape) else "filter"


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
    """`node`, or an op that gives the same, over stored tensors that its kernel can read."""
    if node.op in (SPACE_TO_DEPTH, PAD_CHANNELS, WGRAD_PARTS):
        return node
    if node.op.endswith("_wgrad"):
        return _weight_gradient(store, node)
    if not _suits_tensor_cores(node):
        return replace(node, args=tuple(map(store.stored, node.args)))
    return _forward(store, node) if node.op in FORWARD else _data_gradient(store, node)


def _suits_tensor_cores(node: Node) -> bool:
    return node.op.startswith("conv") and node.args[0].dtype.bytes == 2 and geometry(node).window.groups == 1


def _forward(store: Store, node: Node) -> Node:
    x, w = node.args[0], store.stored(node.args[1])
    if store.tensors[w.name].layout == "tiled":
        return Node("linear", (store.factor(x), w), node.shape, node.dtype)
    if not (strips := strips_for(geometry(node))):
        return replace(node, args=(aligned_image(store, x), _packed_filter(store, w, w.shape)))
    shape = (w.shape[0], strips.read.channels, *strips.read.window.taps)
    args = (strips_image(store, x, strips), _packed_filter(store, w, shape, strips.blocks))
    return replace(node, args=args, window=strips.read.window)


def _data_gradient(store: Store, node: Node) -> Node:
    dy, w = aligned_image(store, node.args[0]), store.stored(node.args[1])
    return replace(node, args=(dy, _packed_filter(store, w, (dy.shape[-1], *w.shape[1:]))))


def _packed_filter(store: Store, w: Node, shape: Shape, blocks: Window | None = None) -> Node:
    """The tensor `w` as a filter of this shape in the layout `filter`."""
    held = store.tensors[w.name]
    if held.layout == "filter":
        return w
    filters, channels, *taps = map(int, shape)
    tiles = (math.prod(taps) * ceil_div(channels, TILE_COLUMNS), filters, TILE_COLUMNS)
    small = math.prod(tiles) * w.dtype.bytes <= _LARGEST_FOLD_BYTES
    kept = held.role == "weight" and small and not held.quantization
    copy = Node(REPACK_FILTER, (w,), tiles, w.dtype, window=blocks)
    return store.view(store.stored(copy, role="fold" if kept else "scratch"), shape, "filter")


def _weight_gradient(store: Store, node: Node) -> Node:
    """Partial sums over stretches of the pixels, which give every multiprocessor work, and then their sum."""
    shape, (x, dy) = geometry(node), node.args
    strips: Strips | None = None
    if _suits_tensor_cores(node):
        strips = strips_for(shape)
        x, dy = (
            strips_image(store, x, strips) if strips else aligned_image(store, x),
            aligned_image(store, dy),
        )
        shape = replace(strips.read if strips else shape, filters=int(dy.shape[-1]))
        columns = round_up(shape.channels, TILE_COLUMNS) * math.prod(shape.window.taps)
        tiles = ceil_div(shape.filters, 128) * ceil_div(columns, 256)
        wanted = DEFAULT_TARGET.multiprocessors // tiles
    else:
        x, dy = store.stored(x), store.stored(dy)
        columns = math.prod(map(int, node.shape[1:]))
        wanted = 4 * DEFAULT_TARGET.multiprocessors // (ceil_div(shape.filters, 64) * ceil_div(columns, 64))
    pixels = max(evaluate(product(dy.shape[:-1]), dims) for dims in store.spec.buckets)
    count = max(1, min(wanted, ceil_div(pixels, PART_STEP) // _FEWEST_PART_STEPS))
    # Parts that would be empty even at the largest bucket are left out.
    count = ceil_div(pixels, evaluate(part_pixels(pixels, count), {}))
    dtype = DType.F64 if node.dtype is DType.F64 else DType.F32
    parts = Node(WGRAD_PARTS, (x, dy), (count, shape.filters, columns), dtype, window=shape.window)
    return Node(
        SUM_PARTS, (store.stored(parts),), node.shape, node.dtype, window=strips.blocks if strips else None
    )
