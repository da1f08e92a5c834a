"""A convolution's or a pooling's geometry, as the kernels and TMA need it."""

import math
from dataclasses import dataclass

from kimectl.base.sizes import Shape, Size, ceil_div, combine, product, round_up
from kimectl.families.stored import ALIGNMENT, Stored
from kimectl.ops.node import Node, Window

FORWARD = ("conv1d", "conv2d", "conv3d")
# Ops that only the planner makes. The first three are copies, which have no epilogue.
SPACE_TO_DEPTH = "space_to_depth"  # an image with each of its windows as one pixel, padded to its shape
PAD_CHANNELS = "pad_channels"  # the same, where the windows are pixels
REPACK_FILTER = "repack_filter"  # a filter as [columns / 64, filters, 64]
# A weight gradient as [parts, filters, columns], each part over some of the pixels.
WGRAD_PARTS = "wgrad_parts"
# The gradient itself. It and REPACK_FILTER have the window of a SPACE_TO_DEPTH, or none.
SUM_PARTS = "sum_parts"
CONVOLUTIONS = (*FORWARD, *(f"{name}_dgrad" for name in FORWARD), WGRAD_PARTS)

PART_STEP = 64  # pixels

# By the count of spatial axes: the bits that TMA has for a corner, and for a tap's offset.
_TMA_BITS = {1: 16, 2: 8, 3: 5}
_MOST_TMA_STRIDE = 8


def tma_can_walk(lower: tuple[int, ...], upper: tuple[int, ...], reach: tuple[int, ...]) -> bool:
    """Whether a tensor map has the bits for these corners, and a load for taps this far from the first."""
    limit = 1 << _TMA_BITS[len(reach)]
    return all(-limit <= 2 * corner < limit for corner in lower + upper) and max(reach) < limit


@dataclass(frozen=True)
class Geometry:
    """Of the forward operation, whichever of its tensors `node` computes."""

    window: Window
    sizes: tuple[int, ...]
    outputs: tuple[int, ...]
    channels: int
    filters: int

    @property
    def declaration(self) -> str:
        """The type Image of kernels/common/window.cuh."""
        window = self.window
        axes = zip(
            self.sizes, self.outputs, window.taps, window.stride, window.padding, window.dilation, strict=True
        )
        padded = [*[(1, 1, 1, 1, 0, 1)] * (3 - len(self.sizes)), *axes]
        types = ", ".join(f"Axis<{', '.join(map(str, axis))}>" for axis in padded)
        return f'#include "common/window.cuh"\nusing Image = Geometry<{types}>;'

    @property
    def reach(self) -> tuple[int, ...]:
        """From a window's first tap to its last."""
        return tuple(
            (taps - 1) * step for taps, step in zip(self.window.taps, self.window.dilation, strict=True)
        )

    @property
    def corners(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """How far the windows' first taps begin past the image's start, and end past its end."""
        padding = self.window.padding
        upper = tuple(side - reach for side, reach in zip(padding, self.reach, strict=True))
        return tuple(-side for side in padding), upper

    @property
    def fits_tma(self) -> bool:
        return tma_can_walk(*self.corners, self.reach) and max(self.window.stride) <= _MOST_TMA_STRIDE

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel comes from the input pixel in its place, and no other."""
        window = self.window
        return max(*window.taps, *window.stride) == 1 and not any(window.padding)


def geometry(node: Node) -> Geometry:
    assert node.window
    first, last = node.args[0].shape, node.args[-1].shape
    x, y = (
        (node.shape, first)
        if node.op.endswith("_dgrad")
        else (first, last if "wgrad" in node.op else node.shape)
    )
    return Geometry(node.window, tuple(map(int, x[1:-1])), tuple(map(int, y[1:-1])), int(x[-1]), int(y[-1]))


def image_strides(x: Stored) -> tuple[Size, ...]:
    """Of every axis but the channels, in elements, outermost first."""
    return x.strides or tuple(product(x.shape[axis:]) for axis in range(1, len(x.shape)))


def part_pixels(pixels: Size, parts: int) -> Size:
    """How many of dy's pixels each part of a weight gradient sums over, until none are left."""
    return combine("*", combine("cdiv", pixels, PART_STEP * parts), PART_STEP)


def filter_columns(shape: Shape, blocks: Window | None, columns: int) -> str:
    """The type Columns of kernels/common/filter_columns.cuh, for an image copied by the windows `blocks`."""
    channels, *taps = map(int, shape[1:])
    depths = blocks.taps if blocks else (1,) * len(taps)
    line_pitch = columns // math.prod(map(ceil_div, taps[:-1], depths))
    block_pitch = round_up(channels * math.prod(depths), ALIGNMENT) if blocks else line_pitch // taps[-1]
    axes = [*[(1, 1)] * (3 - len(taps)), *zip(taps, depths, strict=True)]
    arguments = [*(f"Taps<{count}, {depth}>" for count, depth in axes), channels, block_pitch, line_pitch]
    return (
        f'#include "common/filter_columns.cuh"\n'
        f"using Columns = FilterColumns<{', '.join(map(str, arguments))}>;"
    )
