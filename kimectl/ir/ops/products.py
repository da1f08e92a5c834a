"""Products of matrices. Their kernels read each operand from memory, and do the elementwise work after."""

from collections.abc import Mapping

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, Size, ceil_div, combine, evaluate, format_shape, product, total
from kimectl.ir.node import Node, Op
from kimectl.ir.ops.elementwise import broadcast_shapes

# The side of the blocks that share a scale in `scaled_linear`.
SCALE_BLOCK = 128
# A kernel keeps every group's end in shared memory, and has parameters for each matrix of a list.
MOST_GROUPS = 1024
MOST_MATRICES = 32
# How many elements of a weight the reference widens to float64 at a time.
_BLOCK_ELEMENTS = 1 << 22


class Product(Op):
    """An op that tensor cores can do: one of this module's, or a convolution."""

    precedence = 0

    def fan_in(self, node: Node, dims: Mapping[str, int]) -> float:
        """How many terms one result sums. Sample weights are scaled by it."""
        return evaluate(node.args[0].shape[-1], dims)


class MatrixProduct(Product):
    def shape(self, *arguments: Node) -> Shape:
        raise NotImplementedError

    def flops(self, node: Node) -> Size:
        return product((2, *node.shape, node.args[0].shape[-1]))


class _Linear(MatrixProduct):
    """The passes also give it the filter of a 1x1 convolution as w."""

    def shape(self, *arguments: Node) -> Shape:
        x, w = arguments[:2]
        if not x.shape:
            raise InputError(f"the first operand must be [..., K], but it is {x.description}")
        if len(w.shape) != 2 or not all(isinstance(extent, int) for extent in w.shape):
            advice = "; matmul(x, w.T) takes batches and bucketed dims" if len(w.shape) > 1 else ""
            raise InputError(
                f"the second operand must be [N, K] with fixed N and K, but it is {w.description}{advice}"
            )
        if x.shape[-1] != w.shape[1]:
            swapped = "; declare it as [N, K], with `transpose: true` if it is stored as [K, N]"
            raise InputError(
                f"the last axes of {x.description} and {w.description} differ"
                + (swapped if x.shape[-1] == w.shape[0] else "")
            )
        return (*x.shape[:-1], w.shape[0])

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, w = arguments
        return _linear(x, w.reshape(len(w), -1))


class _ScaledLinear(_Linear):
    def shape(self, *arguments: Node) -> Shape:
        x, w, x_scale, w_scale = arguments
        shape, (columns, depth) = super().shape(x, w), _fixed("w", w, "N", "K")
        if depth % SCALE_BLOCK:
            raise InputError(f"K must be a multiple of {SCALE_BLOCK}, but w is {w.description}")
        for scale, rows, owner in (x_scale, x.shape[:-1], x), (w_scale, (ceil_div(columns, SCALE_BLOCK),), w):
            if scale.shape != (wanted := (*rows, depth // SCALE_BLOCK)):
                raise InputError(
                    f"the scales of {owner.description} must be {format_shape(wanted)}, but they are"
                    f" {scale.description}"
                )
        return shape

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, w, x_scale, w_scale = arguments
        rows = x.astype(np.float64) * x_scale.repeat(SCALE_BLOCK, axis=-1)
        blocks = np.split(w, range(SCALE_BLOCK, len(w), SCALE_BLOCK))
        pairs = zip(blocks, w_scale.astype(np.float64), strict=True)
        return np.concatenate(
            [_linear(rows, block * scales.repeat(SCALE_BLOCK)) for block, scales in pairs], -1
        )


class _Matmul(MatrixProduct):
    def shape(self, *arguments: Node) -> Shape:
        a, b = arguments
        for operand, form in (a, "[..., M, K]"), (b, "[..., K, N]"):
            if len(operand.shape) < 2:
                raise InputError(f"{operand.description} must be {form}; give a vector an axis of 1")
        if a.shape[-1] != b.shape[-2]:
            raise InputError(
                f"{a.description} has {a.shape[-1]} columns, but {b.description} has {b.shape[-2]} rows"
                + ("; transpose the second with .T" if a.shape[-1] == b.shape[-1] else "")
            )
        subject = f"the leading axes of {a.description} and {b.description}"
        return (*broadcast_shapes(a.shape[:-2], b.shape[:-2], subject), a.shape[-2], b.shape[-1])

    def reference(self, node: Node, *arguments: Array) -> Array:
        a, b = arguments
        return np.asarray(a.astype(np.float64) @ b.astype(np.float64))


class Grouped(MatrixProduct):
    """Its last argument holds the ends of its groups of rows."""

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:-1]

    def shape(self, *arguments: Node) -> Shape:
        x, w, ends = arguments
        groups, columns, depth = _fixed("w", w, "groups", "N", "K")
        if groups > MOST_GROUPS:
            raise InputError(f"{w.description} has {groups} groups, past the limit of {MOST_GROUPS}")
        return _grouped_shape(x, ends, groups, columns, depth)

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, w, ends = arguments
        return _by_groups(x, list(w), ends)


class _Ragged(Grouped):
    """A `grouped_linear` that is given a list. Its node has the list's matrices in place of w."""

    def shape(self, *arguments: Node) -> Shape:
        x, *matrices, ends = arguments
        if not 1 <= len(matrices) <= MOST_MATRICES:
            raise InputError(f"the list has {len(matrices)} matrices, but it must have 1 to {MOST_MATRICES}")
        columns, depths = zip(*(_fixed("each of the list", w, "N", "K") for w in matrices), strict=True)
        return _grouped_shape(x, ends, len(matrices), max(columns), max(depths))

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, *matrices, ends = arguments
        return _by_groups(x, matrices, ends)

    def flops(self, node: Node) -> Size:
        """Groups are taken to have equal rows."""
        x, *matrices = factors(node)
        return product(
            (2, x.shape[0], combine("//", total(product(w.shape) for w in matrices), len(matrices)))
        )


def factors(node: Node) -> tuple[Node, ...]:
    """What a product multiplies, without the scales or the ends that follow."""
    return node.args[: -1 if node.op is RAGGED_LINEAR else 2]


def _grouped_shape(x: Node, ends: Node, groups: int, columns: int, depth: int) -> Shape:
    if x.shape[1:] != (depth,):
        advice = "; each matrix is [N, K], so give w.T if it is [K, N]" if x.shape[1:] == (columns,) else ""
        raise InputError(f"x must be [rows, {depth}] to match w, but it is {x.description}{advice}")
    if ends.shape != (groups,):
        raise InputError(f"ends must be [{groups}], an entry for each group, but it is {ends.description}")
    return (x.shape[0], columns)


def _fixed(role: str, node: Node, *form: str) -> tuple[int, ...]:
    fixed = tuple(extent for extent in node.shape if isinstance(extent, int))
    if not len(node.shape) == len(fixed) == len(form):
        raise InputError(f"{role} must be {format_shape(form)}, all fixed, but it is {node.description}")
    return fixed


def _linear(x: Array, w: Array) -> Array:
    """A piece of w at a time: a whole bf16 weight would be four times its size in float64."""
    columns, depth = w.shape
    rows = x.reshape(-1, depth).astype(np.float64)
    result = np.empty((len(rows), columns))
    step = max(1, _BLOCK_ELEMENTS // depth)
    for start in range(0, columns, step):
        result[:, start : start + step] = rows @ w[start : start + step].astype(np.float64).T
    return result.reshape(*x.shape[:-1], columns)


def _by_groups(x: Array, matrices: list[Array], ends: Array) -> Array:
    stops = np.maximum.accumulate(ends.astype(np.int64)).clip(0, len(x))
    result = np.zeros((len(x), max(map(len, matrices))))
    for w, start, stop in zip(matrices, (0, *stops), stops, strict=False):
        if start < stop:
            result[start:stop, : len(w)] = _linear(x[start:stop, : w.shape[1]], w)
    return result


LINEAR = _Linear("linear", ("x", "w"), integral=True)
MATMUL = _Matmul("matmul", ("a", "b"), integral=True)
SCALED_LINEAR = _ScaledLinear("scaled_linear", ("x", "w", "x_scale", "w_scale"))
GROUPED_LINEAR = Grouped("grouped_linear", ("x", "w", "ends"), integral=True)
RAGGED_LINEAR = _Ragged("ragged_linear", ("x", "w", "ends"), integral=True, internal=True)
