"""Ranges, gathers and padding, checked into lookups. Their operands are stored already."""

import ast

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import Size, canonical, combine, evaluate, format_size, product
from kimectl.ir import ops
from kimectl.ir.evaluation import evaluate as value_of
from kimectl.ir.geometry import Option
from kimectl.ir.node import Node, number
from kimectl.spec import views
from kimectl.spec.arithmetic import read_option
from kimectl.spec.scope import Scope
from kimectl.spec.syntax import quote


def arange(start: Size, stop: Size, step: Option, scope: Scope) -> Node:
    if not isinstance(step, int) or not 0 < abs(step) <= DType.I32.largest:
        raise InputError(f"the step is a whole number of 32 bits other than 0, but it is {step}")
    start, text = (
        canonical(start),
        ", ".join(map(format_size, (start, stop, step) if start or step != 1 else (stop,))),
    )
    span = combine("-", stop, start) if step > 0 else combine("-", start, stop)
    count = views.extent_of(combine("cdiv", span, abs(step)))
    scope.require(0, count, f"arange({text}) has no negative size")
    if any(abs(evaluate(end, dims)) > DType.I32.largest for end in (start, stop) for dims in scope.buckets):
        raise InputError(f"arange({text}) does not fit in an i32")
    return Node(ops.ARANGE, (), (count,), DType.I32, options=((start, step),) if start or step != 1 else None)


def index_select(x: Node, ids: Node, axis: int) -> Node:
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], views.extent_of(product(ids.shape))
    along = views.reshaped(ids, (*[1] * len(before), count, *[1] * len(after)))
    found = Node(ops.GATHER, (x, along), (*before, count, *after), x.dtype, axes=(axis,))
    return views.reshaped(found, (*before, *ids.shape, *after))


def gather(x: Node, ids: Node, axis: int, scope: Scope) -> Node:
    if len(ids.shape) != len(x.shape):
        raise InputError(f"{x.description} and its ids, {ids.description}, must have the same number of axes")
    used = tuple(x.shape[at] if at == axis else extent for at, extent in enumerate(ids.shape))
    for at, extent in enumerate(used):
        scope.require(extent, x.shape[at], f"the ids, {ids.description}, fit axis {at} of {x.description}")
    return Node(ops.GATHER, (views.cropped(x, [0] * len(used), used), ids), ids.shape, x.dtype, axes=(axis,))


def flip(x: Node, axis: Option) -> Node:
    return Node(ops.FLIP, (x,), x.shape, x.dtype, axes=views.axes_of(axis, x))


def read_widths(tree: ast.expr, x: Node, scope: Scope) -> list[tuple[int, int]]:
    listed = tree.elts if isinstance(tree, ast.List | ast.Tuple) else []
    pairs = [read_option("widths", each, scope.numbers) for each in listed]
    widths = [(each[0], each[1]) for each in pairs if isinstance(each, tuple) and len(each) == 2]
    if not len(widths) == len(pairs) == len(x.shape):
        raise InputError(
            f"widths must list [before, after] for each of the {len(x.shape)} axes of {x.description}, "
            f"but it is {quote(tree)}"
        )
    return widths


def pad(x: Node, widths: list[tuple[int, int]], mode: str, value: float, scope: Scope) -> Node:
    """A negative width cuts x first."""
    held = float(value_of(ops.cast(number(value, DType.F64), x.dtype), {}))
    if held != value and not x.dtype.is_float:
        raise InputError(f"{x.description} is {x.dtype}, which cannot hold the value {value:g}")
    if value and mode != "constant":
        raise InputError(f"a value is for the mode constant, but the mode is {mode}")
    kept = [
        views.extent_of(combine("+", extent, min(before, 0) + min(after, 0)))
        for extent, (before, after) in zip(x.shape, widths, strict=True)
    ]
    added = tuple((max(before, 0), max(after, 0)) for before, after in widths)
    for axis, extent in enumerate(kept):
        least = int(mode != "constant" and any(added[axis]))
        scope.require(least, extent, f"axis {axis} of {x.description} is long enough for these widths")
    x = views.cropped(x, [max(-before, 0) for before, _ in widths], kept)
    shape = tuple(
        views.extent_of(combine("+", each, sum(pair))) for each, pair in zip(kept, added, strict=True)
    )
    if not (axes := tuple(axis for axis, pair in enumerate(added) if any(pair))):
        return x
    return Node(ops.PAD, (x,), shape, x.dtype, axes=axes, options=ops.Padding(added, mode, held))
