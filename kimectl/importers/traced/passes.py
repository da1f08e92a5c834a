"""The passes in their order. Each gives the same values, or ones that are rounded less."""

from collections.abc import Sequence

from kimectl.importers.traced import maths, views
from kimectl.importers.traced.graph import Traced, Value
from kimectl.importers.traced.rewriting import rewritten


def run_passes(traced: Traced, outputs: Sequence[Value]) -> list[Value]:
    return rewritten(outputs, _as_written)


def _as_written(value: Value) -> Value | None:
    """The short spellings, which the other passes would find harder to read."""
    graph = value.graph
    if value.op == "reshape" and (source := value.args[0]).op in maths.REDUCTIONS:
        axes = axis if isinstance(axis := source.options["axis"], list) else [axis]
        if value.shape == tuple(size for place, size in enumerate(source.shape) if place not in axes):
            return graph.make(source.op, source.args, value.shape, value.dtype, {"axis": axis})
    if value.op == "concat":  # which repeats its parts along the other axes
        axis, parts = value.options["axis"], []
        for part in value.args:
            small = views.with_rank(views.unexpanded(part), part.rank)
            parts.append(small if small.shape[axis] == part.shape[axis] else part)
        return views.expand(views.concat(parts, axis), value.shape)
    return None
