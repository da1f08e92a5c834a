"""Reductions, `softmax` and `cumsum` along any axes, written in the ops that have kernels."""

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, format_shape, product
from kimectl.ir import ops
from kimectl.ir.geometry import Option
from kimectl.ir.node import Node, number
from kimectl.spec import views
from kimectl.spec.operands import is_stored

_REDUCTIONS = {
    "sum": ops.SUM,
    "mean": ops.ROW_MEAN,
    "prod": ops.PROD,
    "logsumexp": ops.LOGSUMEXP,
    **dict.fromkeys(("amax", "amin", "any", "all"), ops.AMAX),
    **dict.fromkeys(("argmax", "argmin"), ops.ARGMAX),
}
_SCANS = {"softmax": ops.SOFTMAX, "log_softmax": ops.LOG_SOFTMAX, "cumsum": ops.CUMSUM}
# Each function's options.
OPTIONS = {**dict.fromkeys(_REDUCTIONS, ("axis", "keepdims")), **dict.fromkeys(_SCANS, ("axis",))}


def along_axes(name: str, x: Node, axis: Option, keep: bool, real: DType) -> Node:
    axes = views.axes_of(axis, x)
    if len(axes) > 1 and (name in _SCANS or name.startswith("arg")):
        raise InputError(f"{name} takes one axis, but it is given {format_shape(axes)}")
    if op := _SCANS.get(name):
        if op is not ops.CUMSUM and axes == (len(x.shape) - 1,):
            return Node(op, (x,), x.shape, real)
        return Node(ops.ACROSS.get(op, op), (x,), x.shape, real, axes=axes)

    def negated(each: Node) -> Node:
        return Node(ops.NEG, (each,), each.shape, real)

    def truth(relation: ops.Truth, a: Node, b: Node) -> Node:
        return Node(relation, (a, b), a.shape or b.shape, DType.BOOL)

    def reduced(each: Node) -> Node:
        return _reduced(_REDUCTIONS[name], each, axes, keep, real)

    zero = number(0.0, real)
    match name:
        case "amin":
            return negated(reduced(negated(x)))
        case "argmin":
            return reduced(negated(x))
        case "any":
            return truth(ops.LESS, zero, reduced(truth(ops.NOT_EQUAL, x, zero)))
        case "all":
            return truth(ops.LESS_EQUAL, reduced(truth(ops.EQUAL, x, zero)), zero)
    return reduced(x)


def _reduced(op: ops.Reduction, x: Node, axes: tuple[int, ...], keep: bool, real: DType) -> Node:
    """One launch takes neighbouring axes, so the last of those go first, and their result is not rounded."""
    if not axes:
        return x
    last, dtype = len(x.shape) - 1, DType.I64 if op.counts else real
    run = tuple(axis for index, axis in enumerate(axes) if axes[-1] - axis == len(axes) - 1 - index)

    def without(gone: tuple[int, ...]) -> Shape:
        return tuple(1 if at in gone else each for at, each in enumerate(x.shape) if keep or at not in gone)

    if run != (last,) and op is ops.ROW_MEAN and all(isinstance(x.shape[axis], int) for axis in run):
        node = Node(ops.MEAN, (x,), without(run), dtype, axes=run)
    elif run[-1] != last:
        node = Node(ops.ACROSS[op], (x,), without(run), dtype, axes=run)
    elif run != (last,) and is_stored(x) and not any(each.quantization for each in x.operands):
        rows = views.reshaped(x, (*x.shape[: run[0]], views.extent_of(product(x.shape[run[0] :]))))
        node = views.reshaped(Node(op, (rows,), rows.shape[:-1], dtype), without(run))
    else:  # a reshape would store all of x
        run = (last,)
        node = Node(op, (x,), without(run), dtype)
    return _reduced(op, node, axes[: -len(run)], keep, real)
