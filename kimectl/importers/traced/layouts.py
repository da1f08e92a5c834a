"""Moving permutations and reshapes later, past every op that does not mind them.

Those round convolutions and attention then meet and cancel, and elementwise work comes to lie directly on the
product whose launch can do it.
"""

from kimectl.importers.traced import maths, views
from kimectl.importers.traced.graph import Reads, Value
from kimectl.importers.traced.rewriting import axes_of, like

_ON_ROWS = ("linear", "rms_norm", "layer_norm", "batch_norm")


def sink(value: Value) -> Value | None:
    if maths.is_elementwise(value):
        return _elementwise(value)
    if value.op == "concat":
        return _concat(value)
    if value.op == "permute":
        return _copied_in_order(value)
    if not value.args or value.args[0].op not in ("permute", "reshape"):
        return None
    view, source = value.args[0], value.args[0].args[0]
    is_on_rows = value.op in _ON_ROWS or (value.op in maths.SCANS and axes_of(value) == [value.rank - 1])
    if is_on_rows:
        return _on_rows(value, view, source)
    order = view.options["axes"] if view.op == "permute" else _unit_order(view)
    if order is None or value.rank != view.rank:
        return None
    options = dict(value.options)
    if value.op in (*maths.REDUCTIONS, "flip", "index_select") or (
        value.op in maths.SCANS and order[options["axis"]] == value.rank - 1
    ):
        axes = sorted(order[axis] for axis in axes_of(value))
        options["axis"] = axes[0] if len(axes) == 1 else axes
    elif value.op == "pad":
        options["widths"] = [options["widths"][axis] for axis in views.inverse(order)]
    else:
        return None
    shape = [value.shape[axis] for axis in views.inverse(order)]
    return views.permute(
        value.graph.make(value.op, (source, *value.args[1:]), shape, value.dtype, options), order
    )


def _sunk(value: Value) -> Value:
    return sink(value) or value


def _permuted(x: Value, order: list[int]) -> Value:
    moved = views.permute(x, order)
    return _sunk(moved) if moved.op == "permute" else moved


def _unit_order(view: Value) -> list[int] | None:
    """The permutation that this reshape was, if it only moves axes of size 1."""
    source = view.args[0]
    units, others = (
        [a for a, size in enumerate(source.shape) if (size == 1) is unit] for unit in (True, False)
    )
    if view.rank != source.rank or [size for size in view.shape if size != 1] != [
        source.shape[a] for a in others
    ]:
        return None
    return [(units if size == 1 else others).pop(0) for size in view.shape]


def _latest(parts: list[Value]) -> Value | None:
    """The view whose source is computed last, and so may share a launch with its reader."""
    moved = [each for each in parts if each.op in ("permute", "reshape")]
    moved = [each for each in moved if Reads.INPUTS in each.reads or len(parts) == 1]
    return max(moved, key=lambda each: each.args[0].serial, default=None)


def _elementwise(value: Value) -> Value | None:
    view = _latest([each for each in value.args if each.shape == value.shape])
    return view and _past(value, view)


def _past(value: Value, view: Value) -> Value | None:
    """The same elementwise op on the source of one of its operands, and the view after it."""
    source = view.args[0]

    def inner(args: list[Value]) -> Value:
        made = like(value, list(map(_trimmed, args)))
        goes_on = source.op in ("permute", "reshape") and source in made.args and maths.is_elementwise(made)
        return (_past(made, source) if goes_on else None) or made

    if view.op == "permute":
        back = views.inverse(view.options["axes"])
        args = [
            _permuted(views.with_rank(each, value.rank), back) if each.rank else each for each in value.args
        ]
        return views.permute(inner(args), view.options["axes"])
    # A later op in this shape needs the reshape anyway, and may do this work in its own launch.
    if any(
        each.serial > view.serial and each.op not in views.VIEWS and Reads.INPUTS in each.reads
        for each in value.args
        if each.shape == value.shape
    ):
        return None
    args = [
        views.unexpanded(views.reshape(views.expand(each, value.shape), source.shape)) for each in value.args
    ]
    if any(each.op == "reshape" and each.args[0].op == "expand" for each in args):
        return None
    return views.reshape(inner(args), value.shape) if source.rank else None


def _trimmed(operand: Value) -> Value:
    """Without the axes of size 1 that a reshape has put in front, which broadcasting supplies."""
    source = operand.args[0] if operand.op == "reshape" else operand
    is_padded = source.rank <= operand.rank and views.with_rank(source, operand.rank) is operand
    return source if is_padded else operand


def _on_rows(value: Value, view: Value, source: Value) -> Value | None:
    """Of an op along the last axis, which the view must leave alone."""
    order = view.options.get("axes")
    if views.is_copy(view) and source.args[0].op == "attention" and view.rank == 2:
        source = views.flatten(source, 2)  # as nn.MultiheadAttention joins its heads, with the batch second
    if source.shape[-1:] != view.shape[-1:] or (order and order[-1] != view.rank - 1):
        return None
    if views.is_copy(view) and value.op == "linear" and source is view.args[0]:
        return None  # its result is the larger to copy
    options = {**value.options, **({"axis": source.rank - 1} if "axis" in value.options else {})}
    shape, args = (*source.shape[:-1], value.shape[-1]), (source, *value.args[1:])
    inner = _sunk(value.graph.make(value.op, args, shape, value.dtype, options, value.keywords))
    return views.permute(inner, order) if order else views.reshape(inner, value.shape)


def _concat(value: Value) -> Value | None:
    if not (view := _latest([each for each in value.args if each.op == "permute"])):
        return None
    order = view.options["axes"]
    parts = [_permuted(each, views.inverse(order)) for each in value.args]
    return views.permute(views.concat(parts, order[value.options["axis"]]), order)


def _copied_in_order(value: Value) -> Value | None:
    """A copy that is then permuted, as in a channel shuffle, is made in that order to begin with."""
    cut, order = value.args[0], value.options["axes"]
    copy = cut.args[0] if cut.op == "slice" else cut
    if not views.is_copy(copy):
        return None
    source = copy.args[0]
    runs = sorted(views.groups(source.shape, copy.shape), key=lambda run: order.index(run[1][0]))
    if [axis for _, after in runs for axis in after] != [axis for axis in order if copy.shape[axis] != 1]:
        return None
    units = [axis for axis, size in enumerate(source.shape) if size == 1]
    moved = views.permute(source, [*units, *(axis for before, _ in runs for axis in before)])
    whole = views.reshape(moved, [copy.shape[axis] for axis in order])
    return (
        whole if cut is copy else views.sliced(whole, [cut.options["parts"][a] for a in order], value.shape)
    )
