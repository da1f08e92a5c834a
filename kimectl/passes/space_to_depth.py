"""Copies of an image that TMA can gather, for channel counts and geometries that it cannot, or only slowly.

The image is padded, and cut into blocks the size of the stride, each of which becomes one pixel. The
convolution then has stride 1. Its last axis's taps are neighbours in memory, so they are read as one strip of
channels: 7x7 taps of 3 channels at stride 2 become 4x4 taps of 16, and then 4x1 of 64.
"""

import math
from dataclasses import dataclass, replace

from kimectl.base.sizes import ceil_div, fixed, product, round_up
from kimectl.families.window import Geometry
from kimectl.ir import ops
from kimectl.ir.graph import Rewriter
from kimectl.ir.node import Node, Window, tensor
from kimectl.ir.operand import ALIGNMENT, TILE_COLUMNS

_FEW_CHANNELS = 32


@dataclass(frozen=True)
class Strips:
    blocks: Window  # over the image. Each is a pixel of the copy
    sizes: tuple[int, ...]  # of the copy
    channels: int  # of the copy
    read: Geometry  # the convolution over the copy's strips


def strips_for(shape: Geometry) -> Strips | None:
    """How to copy the image, where TMA cannot gather it as it is, or would gather mostly zeros."""
    window = shape.window
    # A dilated axis has no blocks that its windows share, so there each window is a block.
    depths = tuple(
        min(taps, stride) if step == 1 else taps
        for taps, stride, step in zip(window.taps, window.stride, window.dilation, strict=True)
    )
    strips = _strips(shape, depths)
    if not shape.fits_tma:
        return strips if strips.read.fits_tma else _strips(shape, (*window.taps[:-1], depths[-1]))
    if shape.channels > _FEW_CHANNELS or not strips.read.fits_tma:
        return None
    if shape.channels >= ALIGNMENT and max(window.dilation) > 1:
        return None
    saved = _steps(shape) / _steps(strips.read)
    # Where the image needs no copy otherwise, the steps saved must pay for one.
    return strips if saved >= 2 or (saved > 1 and shape.channels % ALIGNMENT) else None


def aligned_image(rewriter: Rewriter, x: Node) -> Node:
    """A tensor that holds `x`, with zeros after its channels up to a multiple of 8."""
    channels, axes = fixed(x.shape[-1]), len(x.shape) - 2
    if channels % ALIGNMENT == 0:
        return rewriter.store(x)
    shape = (*x.shape[:-1], round_up(channels, ALIGNMENT))
    pixels = _plain_window((1,) * axes)
    return rewriter.store(Node(ops.PAD_CHANNELS, (_source(rewriter, x),), shape, x.dtype, window=pixels))


def strips_image(rewriter: Rewriter, x: Node, strips: Strips) -> Node:
    shape = (x.shape[0], *strips.sizes, strips.channels)
    copy = rewriter.store(
        Node(ops.SPACE_TO_DEPTH, (_source(rewriter, x),), shape, x.dtype, window=strips.blocks)
    )
    if strips.read.channels == strips.channels:
        return copy
    strides = tuple(product(shape[axis:]) for axis in range(1, len(shape)))
    seen = (x.shape[0], *strips.read.sizes, strips.read.channels)
    return tensor(replace(copy.operand, shape=seen, layout="strips", strides=strides))


def _source(rewriter: Rewriter, x: Node) -> Node:
    """`x` as a copy reads it. That can itself cast a tensor, and move a few channels to the end."""
    inner = x.args[0] if x.op is ops.CAST else x
    planar = inner.op is ops.CHANNELS_LAST and fixed(x.shape[-1]) <= _FEW_CHANNELS
    is_input = inner.op is ops.TENSOR and inner.operand.role == "input"
    return x if planar or is_input else rewriter.store(x)


def _plain_window(taps: tuple[int, ...]) -> Window:
    return Window(taps, (1,) * len(taps), (0,) * len(taps), (1,) * len(taps))


def _strips(shape: Geometry, depths: tuple[int, ...]) -> Strips:
    taps = tuple(map(ceil_div, shape.window.taps, depths))
    sizes = tuple(outputs + count - 1 for outputs, count in zip(shape.outputs, taps, strict=True))
    channels = round_up(shape.channels * math.prod(depths), ALIGNMENT)
    read = replace(
        shape,
        window=_plain_window((*taps[:-1], 1)),
        sizes=(*sizes[:-1], shape.outputs[-1]),
        channels=taps[-1] * channels,
    )
    return Strips(replace(shape.window, taps=depths), sizes, channels, read)


def _steps(shape: Geometry) -> int:
    """Of the main loop, each of which takes 64 channels of one tap."""
    return math.prod(shape.window.taps) * ceil_div(shape.channels, TILE_COLUMNS)
