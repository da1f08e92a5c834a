"""The checked expression tree from which both the CUDA code and the NumPy reference are made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape

# The three kinds of node that are no row of the table of ops.
TENSOR = "tensor"
NUMBER = "number"
KERNEL = "kernel"
# The op around each use of an input that is declared channels-first. Lines cannot call it.
CHANNELS_LAST = "channels_last"
# `x.T`, whose dtype is that of x. Under a transposed sum x may be a vector [N], which becomes [N, 1].
TRANSPOSE = "transpose"
# The products whose last argument holds the ends of their groups.
GROUPED = ("grouped_linear", "ragged_linear")
# The side of the blocks that share a scale in `scaled_linear`.
SCALE_BLOCK = 128


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pooling, an entry for each spatial axis, outermost first.

    A gradient has the window of its forward convolution.
    """

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # on each side
    dilation: tuple[int, ...]
    groups: int = 1


@dataclass(frozen=True)
class Node:
    """One value in a line.

    `dtype` is the stored type of a tensor, the target of a `cast`, the declared output type of a user's
    kernel, and otherwise the type of the line's arithmetic. Options that are numbers, such as `eps`, are
    NUMBER arguments in the order of the op's signature, with defaults filled in. An op that reads a window
    has its options in `window` or `axes` instead.
    """

    op: str
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    name: str = ""  # of a TENSOR or KERNEL
    value: float = 0.0  # of a NUMBER
    reference: Node | None = None  # of a KERNEL: its declared reference, over `args`
    window: Window | None = None
    axes: tuple[int, ...] = ()  # that a `mean` removes: neighbours, in rising order, counted from 0
    tf32: bool = False  # a product may round its f32 operands to tf32

    @property
    def is_single(self) -> bool:
        return all(extent == 1 for extent in self.shape)

    def walk(self) -> Iterator[Node]:
        """This node and all below it, parents first."""
        yield self
        for argument in self.args:
            yield from argument.walk()

    def multiplicands(self) -> list[Node]:
        """What a chain of multiplications multiplies, or else this node alone."""
        return [each for side in self.args for each in side.multiplicands()] if self.op == "mul" else [self]

    def substitute(self, replacements: Mapping[Node, Node]) -> Node:
        if self in replacements:
            return replacements[self]
        return replace(self, args=tuple(argument.substitute(replacements) for argument in self.args))
