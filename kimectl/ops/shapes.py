"""Shape rules. Each takes an op's arguments and gives its result's shape, or says why they do not fit."""

import math
from itertools import zip_longest

from kimectl.errors import InputError
from kimectl.ops.node import CHANNELS_LAST, Node
from kimectl.sizes import Shape, format_shape


def describe(node: Node) -> str:
    """An operand as messages show it, such as `x [tokens, 4096]`."""
    if node.op == CHANNELS_LAST:
        return f"{node.args[0].name} (channels-last: {format_shape(node.shape)})"
    return f"{node.name} {format_shape(node.shape)}".lstrip()


def same(x: Node, *_options: Node) -> Shape:
    return x.shape


def broadcast(left: Node, right: Node) -> Shape:
    """NumPy's rule. A bucketed dim takes any size at run time, so it matches only itself or 1."""
    extents: list[int | str] = []
    for one, other in zip_longest(reversed(left.shape), reversed(right.shape), fillvalue=1):
        if one != other and 1 not in (one, other):
            raise InputError(f"{describe(left)} and {describe(right)} do not broadcast: {one} is not {other}")
        extents.append(other if one == 1 else one)
    return tuple(reversed(extents))


def clamp(x: Node, low: Node, high: Node) -> Shape:
    if low.value > high.value:
        raise InputError(f"min {low.value:g} is above max {high.value:g}")
    return x.shape


def linear(x: Node, w: Node) -> Shape:
    if not x.shape:
        raise InputError(f"the first operand must be [..., K], but it is {describe(x)}")
    if len(w.shape) != 2 or not all(isinstance(extent, int) for extent in w.shape):
        raise InputError(f"the second operand must be [N, K] with fixed N and K, but it is {describe(w)}")
    if x.shape[-1] != w.shape[1]:
        swapped = "; declare it as [N, K], with `transpose: true` if it is stored as [K, N]"
        raise InputError(
            f"the last axes of {describe(x)} and {describe(w)} differ"
            + (swapped if x.shape[-1] == w.shape[0] else "")
        )
    return (*x.shape[:-1], w.shape[0])


def normalized(x: Node, *rest: Node) -> Shape:
    """The rule of the norms, whose other arguments are vectors along the last axis and then `eps`."""
    *vectors, eps = rest
    if not x.shape or not isinstance(x.shape[-1], int):
        raise InputError(f"{describe(x)} needs a last axis of fixed size")
    for vector in vectors:
        if vector.shape != x.shape[-1:]:
            raise InputError(f"{describe(vector)} must be [{x.shape[-1]}], the last axis of {describe(x)}")
    if not 0 <= eps.value < math.inf:
        raise InputError(f"eps is {eps.value:g}, but it cannot be negative or infinite")
    return x.shape
