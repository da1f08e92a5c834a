"""Indexing, `reshape`, `permute` and `expand`, checked into views."""

import ast
from collections.abc import Sequence

from kimectl.base.errors import InputError
from kimectl.base.sizes import (
    Size,
    canonical,
    combine,
    format_shape,
    format_size,
    is_never_negative,
    never_shrinks,
    product,
    quotient,
)
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.spec import limits
from kimectl.spec.arithmetic import read_option, size_of
from kimectl.spec.scope import Scope
from kimectl.spec.syntax import is_none, quote


def extent_of(size: Size) -> Size:
    """`size`, if an axis can have it."""
    if isinstance(size := canonical(size), int) and not 1 <= size <= limits.SIZE:
        raise InputError(f"an axis would have size {size}; sizes are 1 to {limits.SIZE}")
    if not never_shrinks(size):
        raise InputError(
            f"an axis would have size {format_size(size)}, which may shrink as a bucketed dim grows"
        )
    return size


def axis_of(axis: int | tuple[int, ...], x: Node) -> int:
    if not isinstance(axis, int) or not -len(x.shape) <= axis < len(x.shape):
        raise InputError(f"{x.description} has no axis {axis}")
    return axis % len(x.shape)


def axes_of(axis: int | tuple[int, ...], x: Node) -> tuple[int, ...]:
    """In rising order."""
    given = (axis,) if isinstance(axis, int) else axis
    axes = tuple(sorted({axis_of(each, x) for each in given}))
    if not axes or len(axes) < len(given):
        raise InputError(f"axis {format_shape(given)} must list one axis or more, each once")
    return axes


def _viewable(x: Node) -> Node:
    if x.source and x.source.quantization:
        raise InputError(f"'{x.name}' is quantised, so it cannot be reshaped or sliced; declare its parts")
    return x


def reshaped(x: Node, shape: Sequence[Size]) -> Node:
    if len(shape) > limits.AXES:
        raise InputError(f"{format_shape(shape)} has {len(shape)} axes, past the limit of {limits.AXES}")
    return x if tuple(shape) == x.shape else ops.RESHAPE.apply(_viewable(x), *shape)


def reshape(x: Node, sizes: ast.expr, scope: Scope) -> Node:
    if not isinstance(sizes, ast.List | ast.Tuple):
        raise InputError(f"the shape is a list such as [tokens, 12, 64], but it is {quote(sizes)}")
    given, whole = [size_of(each, scope.sizes) for each in sizes.elts], canonical(product(x.shape))
    if given.count(-1) > 1:
        raise InputError("only one size can be -1")
    rest = quotient(whole, product(extent_of(each) for each in given if each != -1))
    if rest is None or (-1 not in given and rest != 1):
        if -1 in given or canonical(product(given)) != whole:
            raise InputError(
                f"{x.description} has {format_size(whole)} elements, which do not fit {format_shape(given)}"
            )
        rest = 1
    shape = [extent_of(rest if each == -1 else each) for each in given]
    for extent in shape:
        scope.require(0, extent, f"{format_shape(shape)} has no negative size")
    return reshaped(x, shape)


def permute(x: Node, order: ast.expr, scope: Scope) -> Node:
    given = read_option("the order", order, scope.numbers)
    axes = [axis_of(each, x) for each in given] if isinstance(given, tuple) else []
    if sorted(axes) != list(range(len(x.shape))):
        raise InputError(f"the order must list each axis of {x.description} once, but it is {quote(order)}")
    return x if axes == sorted(axes) else ops.PERMUTE.apply(_viewable(x), *axes)


def expand(x: Node, sizes: ast.expr, scope: Scope) -> Node:
    if not isinstance(sizes, ast.List | ast.Tuple) or len(sizes.elts) < len(x.shape):
        raise InputError(
            f"the shape must list a size for each axis of {x.description}, but it is {quote(sizes)}"
        )
    own = reshaped(x, (*[1] * (len(sizes.elts) - len(x.shape)), *x.shape))
    given = [size_of(each, scope.sizes) for each in sizes.elts]
    shape = tuple(old if new == -1 else extent_of(new) for old, new in zip(own.shape, given, strict=True))
    for old, new in zip(own.shape, shape, strict=True):
        if old not in (1, new):
            raise InputError(
                f"{x.description} cannot expand to {format_shape(shape)}: only an axis of 1 grows"
            )
        scope.require(0, new, f"{format_shape(shape)} has no negative size")
    return own if shape == own.shape else Node(ops.EXPAND, (_viewable(x),), shape, x.dtype)


def cropped(x: Node, starts: Sequence[int], shape: Sequence[Size]) -> Node:
    if tuple(shape) == x.shape:
        return x
    return Node(
        ops.SLICE, (_viewable(x),), tuple(shape), x.dtype, options=tuple((start, 1) for start in starts)
    )


def _is_ellipsis(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Constant) and tree.value is Ellipsis


def indexed(x: Node, index: ast.expr, scope: Scope) -> Node:
    """As in NumPy, but a slice may not pass the end of its axis."""
    items = list(index.elts) if isinstance(index, ast.Tuple) else [index]
    dots = [place for place, item in enumerate(items) if _is_ellipsis(item)]
    spare = len(x.shape) - sum(not is_none(item) for item in items) + len(dots)
    if spare < 0 or len(dots) > 1:
        raise InputError(f"{x.description} has too few axes" if spare < 0 else "an index has only one `...`")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [ast.Slice()] * spare
    extents, parts, shape = iter(x.shape), list[tuple[Size, int, Size]](), list[Size]()
    for item in items:
        if is_none(item):
            shape.append(1)
            continue
        parts.append(_part(x, item, next(extents), scope))
        shape += [parts[-1][2]] if isinstance(item, ast.Slice) else []
    if (kept := tuple(count for _, _, count in parts)) != x.shape:
        x = Node(ops.SLICE, (_viewable(x),), kept, x.dtype, options=tuple(part[:2] for part in parts))
    return reshaped(x, shape)


def _part(x: Node, item: ast.expr, extent: Size, scope: Scope) -> tuple[Size, int, Size]:
    """Its start, step and count."""

    def place(tree: ast.expr | None, default: Size) -> Size:
        if tree is None or is_none(tree):
            return default
        if any(
            isinstance(each, ast.Name) and each.id in scope.tensors and each.id not in scope.sizes
            for each in ast.walk(tree)
        ):
            raise InputError(
                "a tensor cannot be an index; write embedding(ids, table), or index_select(x, ids, axis)"
            )
        size = canonical(size_of(tree, scope.sizes))
        from_end = size != 0 and is_never_negative(combine("-", 0, size))
        return canonical(combine("+", extent, size)) if from_end else size

    step: int | tuple[int, ...] = 1
    if isinstance(item, ast.Slice):
        start, stop = place(item.lower, 0), place(item.upper, extent)
        step = read_option("a step", item.step, scope.numbers) if item.step else 1
    else:
        start = place(item, 0)
        stop = canonical(combine("+", start, 1))
    if not isinstance(step, int) or step < 1:
        raise InputError(f"a step is a number from 1 up, not {step}")
    fact = f"[{ast.unparse(item)}] lies inside an axis of {format_size(extent)}, in {x.description}"
    for low, high in (0, start), (start, stop), (stop, extent):
        scope.require(low, high, fact)
    return start, step, extent_of(combine("cdiv", combine("-", stop, start), step))
