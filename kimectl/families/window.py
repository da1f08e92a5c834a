"""A convolution's or a pooling's geometry, as the kernels and TMA need it."""

from dataclasses import dataclass

from kimectl.ops.node import Node, Window

FORWARD = ("conv1d", "conv2d", "conv3d")
PATCHES = "patches"  # an op that only the planner makes

# By the count of spatial axes: the bits that TMA has for a corner, and for a tap's offset.
_TMA_BITS = {1: 16, 2: 8, 3: 5}
_MOST_TMA_STRIDE = 8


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
        limit = 1 << _TMA_BITS[len(self.sizes)]
        corners_fit = all(-limit <= 2 * corner < limit for side in self.corners for corner in side)
        return corners_fit and max(self.reach) < limit and max(self.window.stride) <= _MOST_TMA_STRIDE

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
        else (first, last if node.op.endswith("_wgrad") else node.shape)
    )
    return Geometry(node.window, tuple(map(int, x[1:-1])), tuple(map(int, y[1:-1])), int(x[-1]), int(y[-1]))
