"""A convolution's or a pooling's geometry, as the kernels and TMA need it."""

from dataclasses import dataclass

from kimectl.base.sizes import Shape, Size, fixed, product
from kimectl.ir import ops
from kimectl.ir.geometry import filter_pitches
from kimectl.ir.node import Node, Window
from kimectl.ir.operand import ALIGNMENT, Operand

# By the count of spatial axes: the bits that TMA has for a corner, and for a tap's offset.
_TMA_BITS = {1: 16, 2: 8, 3: 5}
_MOST_TMA_STRIDE = 8
# The most channels that a group reads in the family `depthwise`.
NARROW_GROUP = 16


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
    def group(self) -> tuple[int, int]:
        """The channels and the filters of one group."""
        return self.channels // self.window.groups, self.filters // self.window.groups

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
    x, y = node.args[0].shape, node.shape
    if isinstance(node.op, ops.DataGradient):
        x, y = y, x
    elif isinstance(node.op, ops.WeightGradient):
        y = node.args[1].shape
    return Geometry(
        node.window, tuple(map(fixed, x[1:-1])), tuple(map(fixed, y[1:-1])), fixed(x[-1]), fixed(y[-1])
    )


def groups_suit_products(node: Node) -> bool:
    """Whether a convolution has no groups, or ones that are worth a product each and start on 16 bytes."""
    shape = geometry(node)
    if shape.window.groups == 1:
        return True
    read, written = shape.group[:: -1 if isinstance(node.op, ops.DataGradient) else 1]
    is_aligned = read % ALIGNMENT == 0 and written % ALIGNMENT == 0
    return is_aligned and read > NARROW_GROUP and not isinstance(node.op, ops.WeightGradient)


def image_strides(x: Operand) -> tuple[Size, ...]:
    """Of every axis but the channels, in elements, outermost first."""
    return x.strides or tuple(product(x.shape[axis:]) for axis in range(1, len(x.shape)))


def filter_columns(shape: Shape, blocks: Window | None, columns: int) -> str:
    """The type Columns of kernels/common/filter_columns.cuh, for an image copied by the windows `blocks`."""
    channels, *taps = map(fixed, shape[1:])
    depths, block_pitch, line_pitch = filter_pitches(shape, blocks, columns)
    axes = [*[(1, 1)] * (3 - len(taps)), *zip(taps, depths, strict=True)]
    arguments = [*(f"Taps<{count}, {depth}>" for count, depth in axes), channels, block_pitch, line_pitch]
    return (
        f'#include "common/filter_columns.cuh"\n'
        f"using Columns = FilterColumns<{', '.join(map(str, arguments))}>;"
    )
