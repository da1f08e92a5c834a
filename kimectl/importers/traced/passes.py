"""The passes in their order. Each gives the same values, or ones that are rounded less."""

from collections import Counter
from collections.abc import Sequence

from kimectl.importers.traced import attention, constants, functions, layouts, maths, rotations, views
from kimectl.importers.traced.graph import Value, in_order
from kimectl.importers.traced.integers import with_exact_integers
from kimectl.importers.traced.rewriting import axes_of, rewritten

_RULES = (
    rotations.recognise,  # before its tables are folded, and so rounded
    rotations.signs_after_joining,
    constants.fold_constants,
    functions.recognise,
    attention.recognise,
    layouts.sink,
    functions.absorb_vectors,
)


def run_passes(outputs: Sequence[Value]) -> list[Value]:
    for rule in _RULES:
        outputs = rewritten(outputs, rule)
    outputs = with_exact_integers(outputs)
    values = in_order(outputs)
    readers = Counter([*outputs, *(each for value in values for each in value.args)])
    private = {each for each in values if each.op == "reshape" and readers[each.args[0]] == 1}
    outputs = rewritten(outputs, _without_kept_axes, private)
    return constants.with_exact_steps(rewritten(outputs, _without_repeats))


def _without_kept_axes(value: Value) -> Value | None:
    """A reduction keeps its axes during the passes, where a reshape drops them."""
    if value.op != "reshape" or (source := value.args[0]).op not in maths.REDUCTIONS:
        return None
    if value.shape != tuple(size for axis, size in enumerate(source.shape) if axis not in axes_of(source)):
        return None
    return value.graph.make(
        source.op, source.args, value.shape, value.dtype, {"axis": source.options["axis"]}
    )


def _without_repeats(value: Value) -> Value | None:
    """A spec's `concat` repeats its parts along the other axes by itself."""
    if value.op != "concat":
        return None
    axis, parts = value.options["axis"], []
    for part in value.args:
        small = views.with_rank(views.unexpanded(part), part.rank)
        parts.append(small if small.shape[axis] == part.shape[axis] else part)
    return views.expand(views.concat(parts, axis), value.shape)
