"""The passes' rules for convolutions: their copies, and the layouts that they want of their filters."""

import math
from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, ceil_div, evaluate, fixed, product, round_up
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.families.window import Geometry, geometry, groups_suit_products
from kimectl.ir import ops
from kimectl.ir.geometry import PART_STEP, part_pixels
from kimectl.ir.graph import Rewriter
from kimectl.ir.node import Node, Window, tensor
from kimectl.ir.operand import ALIGNMENT, TILE_COLUMNS, Layout
from kimectl.passes.products import aligned
from kimectl.passes.space_to_depth import Strips, aligned_image, strips_for, strips_image
from kimectl.spec.model import Spec

_FEWEST_PART_STEPS = 4
_PART_TILES = ((64, 128), (128, 128), (128, 192), (128, 256))
_MOST_WAVES = 4
# In a cycle of an H100, a multiprocessor multiplies so many outputs of a step, and loads so many of its rows.
_STEP_OUTPUTS, _STEP_ROWS = 32, 0.47
# The whole GPU reads so many channels of a step, or writes and reads back so many elements of parts.
_MEMORY_CHANNELS, _PART_ELEMENTS = 14.7, 370


def weight_layout(reader: Node, position: int) -> Layout:
    """The layout in which `reader` would like a weight that is its argument at `position`."""
    if position != 1 or not _suits_tensor_cores(reader) or isinstance(reader.op, ops.WeightGradient):
        return "dense"
    shape = geometry(reader)
    if isinstance(reader.op, ops.DataGradient):
        return "dense" if shape.filters % ALIGNMENT else "filter"
    if shape.window.groups > 1:
        return "filter"
    return "tiled" if shape.is_pointwise else "dense" if strips_for(shape) else "filter"


def legal(rewriter: Rewriter, node: Node, spec: Spec) -> Node:
    """`node`, or an op that gives the same, over stored tensors that its kernel can read."""
    if isinstance(node.op, ops.WeightGradient):
        return _weight_gradient(rewriter, node, spec)
    if not _suits_tensor_cores(node):
        return node.with_args(*map(rewriter.store, node.args))
    return _forward(rewriter, node) if isinstance(node.op, ops.Forward) else _data_gradient(rewriter, node)


def _suits_tensor_cores(node: Node) -> bool:
    return node.args[0].dtype.bytes == 2 and groups_suit_products(node)


def _forward(rewriter: Rewriter, node: Node) -> Node:
    x, w = node.args[0], rewriter.store(node.args[1])
    if w.operand.layout == "tiled":
        return Node(ops.LINEAR, (aligned(rewriter, x), w), node.shape, node.dtype)
    image = geometry(node)
    if image.window.groups > 1 or not (strips := strips_for(image)):
        return node.with_args(aligned_image(rewriter, x), _packed_filter(rewriter, w, w.shape))
    shape = (w.shape[0], strips.read.channels, *strips.read.window.taps)
    args = (strips_image(rewriter, x, strips), _packed_filter(rewriter, w, shape, strips.blocks))
    return replace(node, args=args, window=strips.read.window)


def _data_gradient(rewriter: Rewriter, node: Node) -> Node:
    dy, w = aligned_image(rewriter, node.args[0]), rewriter.store(node.args[1])
    return node.with_args(dy, _packed_filter(rewriter, w, (dy.shape[-1], *w.shape[1:])))


def _packed_filter(rewriter: Rewriter, w: Node, shape: Shape, blocks: Window | None = None) -> Node:
    """The tensor `w` as a filter of this shape in the layout `filter`."""
    if w.operand.layout == "filter":
        return w
    filters, channels, *taps = map(fixed, shape)
    tiles = (math.prod(taps) * ceil_div(channels, TILE_COLUMNS), filters, TILE_COLUMNS)
    copy = rewriter.store(Node(ops.REPACK_FILTER, (w,), tiles, w.dtype, window=blocks))
    return tensor(replace(copy.operand, shape=shape, layout="filter"))


def _fastest_count(shape: Geometry, columns: int, steps: int) -> int:
    """Of parts that fill whole waves. Small tiles load more, but need fewer parts, which cost traffic too."""
    room, times = DEFAULT_TARGET.multiprocessors, dict[int, float]()
    filters, reading = shape.filters, steps * (shape.channels + shape.filters) / _MEMORY_CHANNELS
    for down, across in _PART_TILES:
        tiles = ceil_div(filters, down) * ceil_div(columns, across)
        step = max(down * across / _STEP_OUTPUTS, (down + across) / _STEP_ROWS)
        for count in (max(1, waves * room // tiles) for waves in range(1, _MOST_WAVES + 1)):
            time = max(reading, ceil_div(tiles * count, room) * ceil_div(steps, count) * step)
            times[count] = min(time + count * filters * columns / _PART_ELEMENTS, times.get(count, math.inf))
    return min(times, key=times.__getitem__)


def _weight_gradient(rewriter: Rewriter, node: Node, spec: Spec) -> Node:
    """Partial sums over stretches of the pixels, which give every multiprocessor work, and then their sum."""
    shape, (x, dy) = geometry(node), node.args
    pixels = max(evaluate(product(dy.shape[:-1]), dims) for dims in spec.buckets)
    strips: Strips | None = None
    if _suits_tensor_cores(node):
        strips = strips_for(shape)
        x, dy = (
            strips_image(rewriter, x, strips) if strips else aligned_image(rewriter, x),
            aligned_image(rewriter, dy),
        )
        shape = replace(strips.read if strips else shape, filters=fixed(dy.shape[-1]))
        columns = round_up(shape.channels, TILE_COLUMNS) * math.prod(shape.window.taps)
        if spec.widest_parts:
            tiles = ceil_div(shape.filters, 128) * ceil_div(columns, 256)
            wanted = DEFAULT_TARGET.multiprocessors // tiles
        else:
            wanted = _fastest_count(shape, columns, ceil_div(pixels, PART_STEP))
    else:
        x, dy = rewriter.store(x), rewriter.store(dy)
        columns = math.prod(map(fixed, node.shape[1:]))
        wanted = 4 * DEFAULT_TARGET.multiprocessors // (ceil_div(shape.filters, 64) * ceil_div(columns, 64))
    count = max(1, min(wanted, ceil_div(pixels, PART_STEP) // _FEWEST_PART_STEPS))
    # Parts that would be empty even at the largest bucket are left out.
    count = ceil_div(pixels, evaluate(part_pixels(pixels, count), {}))
    dtype = DType.F64 if node.dtype is DType.F64 else DType.F32
    parts = Node(ops.WGRAD_PARTS, (x, dy), (count, shape.filters, columns), dtype, window=shape.window)
    return Node(
        ops.SUM_PARTS,
        (rewriter.store(parts),),
        node.shape,
        node.dtype,
        window=strips.blocks if strips else None,
    )
