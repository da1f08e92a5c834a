"""What the passes share: making a value again from new arguments, and walking a graph with a rule."""

from collections.abc import Callable, Container, Sequence

from kimectl.importers.traced import maths, views
from kimectl.importers.traced.graph import Unsupported, Value, in_order

# It is given a value whose arguments are rewritten already, and returns an equal one, or None to keep it.
Rule = Callable[[Value], Value | None]


def remade(value: Value, args: Sequence[Value]) -> Value:
    """The same op of other arguments, which have the old ones' shapes."""
    if tuple(args) == value.args:
        return value
    match value.op:
        case "reshape":
            return views.reshape(args[0], value.shape)
        case "permute":
            return views.permute(args[0], value.options["axes"])
        case "slice":
            return views.sliced(args[0], value.options["parts"], value.shape)
        case "expand":
            return views.expand(args[0], value.shape)
    if maths.is_elementwise(value):
        return views.expand(like(value, args), value.shape)
    return value.graph.make(value.op, args, value.shape, value.dtype, value.options, value.keywords)


def like(value: Value, args: Sequence[Value]) -> Value:
    """The same elementwise op of arguments of any shapes."""
    if value.op == "cast" and value.dtype.is_float:
        return maths.cast(args[0], value.dtype)
    if value.op == "cast":  # which has been truncated or wrapped already
        small = views.unexpanded(args[0])
        return views.expand(value.graph.make("cast", (small,), small.shape, value.dtype), args[0].shape)
    return maths.elementwise(value.op, *args, dtype=value.dtype, **value.options)


def uncast(value: Value) -> Value:
    """Without the casts between floats round it. One to or from FP8 changes values too much to be dropped."""
    while value.op == "cast" and all(x.dtype.is_float and not x.dtype.is_fp8 for x in (value, *value.args)):
        value = value.args[0]
    return value


def either_way(value: Value, op: str) -> list[tuple[Value, Value]]:
    """The operands of this commutative op in both orders, without casts. Nothing for another op."""
    if value.op != op:
        return []
    a, b = map(uncast, value.args)
    return [(a, b), (b, a)]


def scaled(value: Value) -> tuple[Value, float] | None:
    """x and c, if it is x times or over a number."""
    for x, other in either_way(value, "mul"):
        if (factor := maths.number_of(other)) is not None and x.shape == value.shape:
            return x, factor
    if value.op == "div" and (divisor := maths.number_of(value.args[1])):
        return uncast(value.args[0]), 1 / divisor
    return None


def axes_of(reduction: Value) -> list[int]:
    axis = reduction.options["axis"]
    return axis if isinstance(axis, list) else [axis]


def rewritten(roots: Sequence[Value], rule: Rule, only: Container[Value] | None = None) -> list[Value]:
    """With `only`, the rule is asked about no other of the old values."""
    new: dict[Value, Value] = {}
    for old in in_order(roots):
        graph, outer = old.graph, old.graph.origin
        graph.origin = old.origin
        try:
            new[old] = value = remade(old, [new[each] for each in old.args])
            if only is None or old in only:
                new[old] = rule(value) or value
        except Unsupported:  # the new form has a limit that the old one has not
            new.setdefault(old, old)
        finally:
            graph.origin = outer
        assert new[old].shape == old.shape
    return [new[root] for root in roots]
