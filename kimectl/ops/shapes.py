"""Shape rules. Each takes an op's arguments and gives its result's shape, or says why they do not fit."""

import math
from itertools import zip_longest

from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, ceil_div, format_shape
from kimectl.ops.node import CHANNELS_LAST, SCALE_BLOCK, TRANSPOSE, Node

# A kernel keeps every group's end in shared memory, and has parameters for each matrix of a list.
MOST_GROUPS = 1024
MOST_MATRICES = 32


def describe(node: Node) -> str:
    """An operand as messages show it, such as `x [tokens, 4096]`."""
    if node.op == CHANNELS_LAST:
        return f"{node.args[0].name} (channels-last: {format_shape(node.shape)})"
    if node.op == TRANSPOSE and node.args[0].name:
        return f"{node.args[0].name}.T {format_shape(node.shape)}"
    return f"{node.name} {format_shape(node.shape)}".lstrip()


def same(x: Node, *_options: Node) -> Shape:
    return x.shape


def broadcast(left: Node, right: Node) -> Shape:
    by_row = left.shape == right.shape[:-1] or right.shape == left.shape[:-1]
    advice = "; a value for each row needs a last axis of 1, in its shape or by keepdims=True" * by_row
    return _broadcast(left.shape, right.shape, f"{describe(left)} and {describe(right)}", advice)


def _broadcast(left: Shape, right: Shape, subject: str, advice: str = "") -> Shape:
    """NumPy's rule. A bucketed dim takes any size at run time, so it matches only itself or 1."""
    extents: list[int | str] = []
    for one, other in zip_longest(reversed(left), reversed(right), fillvalue=1):
        if one != other and 1 not in (one, other):
            raise InputError(f"{subject} do not broadcast: {one} is not {other}{advice}")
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
        raise InputError(
            f"the second operand must be [N, K] with fixed N and K, but it is {describe(w)}"
            + "; matmul(x, w.T) takes batches and bucketed dims" * (len(w.shape) > 1)
        )
    if x.shape[-1] != w.shape[1]:
        swapped = "; declare it as [N, K], with `transpose: true` if it is stored as [K, N]"
        raise InputError(
            f"the last axes of {describe(x)} and {describe(w)} differ"
            + (swapped if x.shape[-1] == w.shape[0] else "")
        )
    return (*x.shape[:-1], w.shape[0])


def matmul(a: Node, b: Node) -> Shape:
    for operand, form in (a, "[..., M, K]"), (b, "[..., K, N]"):
        if len(operand.shape) < 2:
            raise InputError(f"{describe(operand)} must be {form}; give a vector an axis of 1")
    if a.shape[-1] != b.shape[-2]:
        raise InputError(
            f"{describe(a)} has {a.shape[-1]} columns, but {describe(b)} has {b.shape[-2]} rows"
            + ("; transpose the second with .T" if a.shape[-1] == b.shape[-1] else "")
        )
    batch = _broadcast(a.shape[:-2], b.shape[:-2], f"the leading axes of {describe(a)} and {describe(b)}")
    return (*batch, a.shape[-2], b.shape[-1])


def scaled_linear(x: Node, w: Node, x_scale: Node, w_scale: Node) -> Shape:
    shape, (columns, depth) = linear(x, w), _fixed("w", w, "N", "K")
    if depth % SCALE_BLOCK:
        raise InputError(f"K must be a multiple of {SCALE_BLOCK}, but w is {describe(w)}")
    for scale, rows, owner in (x_scale, x.shape[:-1], x), (w_scale, (ceil_div(columns, SCALE_BLOCK),), w):
        if scale.shape != (wanted := (*rows, depth // SCALE_BLOCK)):
            raise InputError(
                f"the scales of {describe(owner)} must be {format_shape(wanted)}, but they are"
                f" {describe(scale)}"
            )
    return shape


def grouped_linear(x: Node, w: Node, ends: Node) -> Shape:
    groups, columns, depth = _fixed("w", w, "groups", "N", "K")
    if groups > MOST_GROUPS:
        raise InputError(f"{describe(w)} has {groups} groups, past the limit of {MOST_GROUPS}")
    return _grouped(x, ends, groups, columns, depth)


def ragged_linear(x: Node, *rest: Node) -> Shape:
    *matrices, ends = rest
    if not 1 <= len(matrices) <= MOST_MATRICES:
        raise InputError(f"the list has {len(matrices)} matrices, but it must have 1 to {MOST_MATRICES}")
    columns, depths = zip(*(_fixed("each of the list", w, "N", "K") for w in matrices), strict=True)
    return _grouped(x, ends, len(matrices), max(columns), max(depths))


def _grouped(x: Node, ends: Node, groups: int, columns: int, depth: int) -> Shape:
    if x.shape[1:] != (depth,):
        raise InputError(
            f"x must be [rows, {depth}] to match w, but it is {describe(x)}"
            + "; each matrix is [N, K], so give w.T if it is [K, N]" * (x.shape[1:] == (columns,))
        )
    if ends.shape != (groups,):
        raise InputError(f"ends must be [{groups}], an entry for each group, but it is {describe(ends)}")
    return (x.shape[0], columns)


def _fixed(role: str, node: Node, *form: str) -> tuple[int, ...]:
    fixed = tuple(extent for extent in node.shape if isinstance(extent, int))
    if not len(node.shape) == len(fixed) == len(form):
        raise InputError(f"{role} must be {format_shape(form)}, all fixed, but it is {describe(node)}")
    return fixed


def along_rows(x: Node) -> Shape:
    if not x.shape:
        raise InputError(f"{describe(x)} has no axis -1")
    return x.shape


def reduced(x: Node) -> Shape:
    return along_rows(x)[:-1]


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
