"""Work on constants and sizes alone: folding it, and keeping its roundings where they decide an index."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import names_in
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Reads, Value, in_order
from kimectl.importers.traced.known import at_sizes, known
from kimectl.importers.traced.rewriting import rewritten

_FOLDED = 1024  # elements; the plan works larger results out for itself, at load
_LONGEST = 1 << 13  # the size up to which a dim is tried
_MOST_ELEMENTS = _LONGEST**2
_SHIFTS = (*views.VIEWS, "cast", "add", "sub", "neg", "abs", "maximum", "minimum")
_STEPS = ("floor", "ceil", "trunc", "round", "floor_divide", "trunc_divide")


def follows_sizes(step: Value, offsets: bool) -> bool:
    """Whether its value at one place may change with a call's sizes, other than by an allowed offset."""
    sized = [each for each in step.args if isinstance(each.options.get("value"), str | tuple)]
    if sized and step.op not in views.VIEWS:
        return not (offsets and step.op in ("add", "sub", "mul") and times(*step.shape) != 1)
    if step.op == "slice":
        return any(not isinstance(start, int) for start, _ in step.options["parts"])
    is_along_axis = step.op in (*maths.REDUCTIONS, "softmax", "log_softmax", "flip", "pad")
    return Reads.SIZES in step.reads and (is_along_axis or bool(sized) or step.op == "constant")


def _singles_out_sizes(steps: Sequence[Value]) -> bool:
    """Whether a size reaches a test that may differ at one size alone, which samples would miss."""
    shifted: set[Value] = set()
    for step in steps:
        if isinstance(step.options.get("value"), str | tuple) or shifted.intersection(step.args):
            if step.op in ("equal", "not_equal", "remainder", "fmod"):
                return True
            if step.dtype is not DType.BOOL:
                shifted.add(step)
    return False


def dims_in(steps: Sequence[Value]) -> set[str]:
    sizes = [size for each in steps for size in (*each.shape, each.options.get("value", 0))]
    return {name for size in sizes if isinstance(size, str | tuple) for name in names_in(size)}


def _only_compares_distances(steps: Sequence[Value]) -> bool:
    """Whether places are only shifted a little and compared, so that nothing new happens past `_LONGEST`."""
    places: set[Value] = set()
    shift = 0.0
    for step in steps:
        if step.op == "arange" or isinstance(step.options.get("value"), str | tuple):
            places.add(step)
        elif places.intersection(step.args):
            others = [maths.number_of(each) for each in step.args if each not in places]
            if None in others or step.op not in (*_SHIFTS, *maths.COMPARISONS):
                return False
            shift += sum(abs(each or 0) for each in others)
            if step.op in _SHIFTS:
                places.add(step)
        elif step.op == "slice" and Reads.SIZES in step.reads & ~step.args[0].reads:
            return False  # the start of a table says nothing of its end
    return shift <= _LONGEST / 2


def samples(value: Value, offsets: bool = False) -> Iterator[Array | None]:
    """A constant in calls of several sizes, the smallest first. None where it cannot be worked out.

    These stand for all calls, since what a place holds does not depend on the sizes. With `offsets`, a size
    may be added to a place or multiply it, as where a mask is aligned with the last key.
    """
    graph, steps = value.graph, in_order([value])
    if any(follows_sizes(each, offsets) for each in steps) or _singles_out_sizes(steps):
        yield None
    used = dims_in(steps)
    low, high = graph.dims.lowest, graph.dims.largest
    if any(high[name] > _LONGEST for name in used) and _only_compares_distances(steps):
        high = {name: max(min(size, _LONGEST), low[name]) for name, size in high.items()}
    calls = [
        low,
        *(
            {name: min(low[name] + step + 2 * at, high[name]) for at, name in enumerate(high)}
            for step in (1, 6)
        ),
    ]
    calls += [low | {name: high[name]} for name in sorted(used) if len(used) > 1]
    for dims in [*calls, high] if used else [low]:
        yield at_sizes(value, dims, _MOST_ELEMENTS)
    graph.dims.rely_on_largest(used)  # a reader that stopped earlier has concluded nothing


def fold_constants(value: Value) -> Value | None:
    """Small results become constants, and a truth that never varies becomes a number."""
    if value.op in ("embedding", "index_select") and (taken := _taken_in_order(value)):
        return taken
    if not value.is_constant or value.op in ("number", "arange", "expand"):
        return None
    count = times(*value.shape)
    is_part = value.op == "slice" and value.args[0].op == "constant" and isinstance(count, int)
    is_small = isinstance(count, int) and count <= (_FOLDED if value.reads is Reads.NOTHING else 1)
    if (is_small or is_part) and count and (count == 1 or value.op not in ("constant", "reshape", "permute")):
        found = known(value, 1 << 22)
        if found is not None and not (found.dtype != object and np.isnan(found).any()):
            return value.graph.constant(found, value.dtype)
    if value.dtype is DType.BOOL and value.op not in views.VIEWS:
        for truth in (True, False):
            if all(each is not None and (each == truth).all() for each in samples(value)):
                return value.graph.full(value.shape, truth, DType.BOOL)
    return None


def _taken_in_order(lookup: Value) -> Value | None:
    """Exporters write `mask[rows, columns]` as a lookup of every element in turn."""
    table, ids = lookup.args[::-1] if lookup.op == "embedding" else lookup.args
    axis = lookup.options.get("axis", 0)
    if not ids.is_constant or times(*ids.shape) != table.shape[axis]:
        return maths.take(table, ids, axis) if views.unexpanded(ids).op == "number" else None
    is_count = (
        each is not None and (each.ravel() == np.arange(each.size)).all()
        for each in samples(ids, offsets=True)
    )
    return views.reshape(table, lookup.shape) if all(is_count) else None


def with_exact_steps(outputs: Sequence[Value]) -> list[Value]:
    """Floats that become integers, and positions that become whole, get each of the source's roundings.

    T5 sorts distances into ranges by a logarithm, and one ulp moves those at a range's edge. Each step is
    computed in f64 and rounded to its own type, which gives the source's bits on any device.
    """
    values = in_order(outputs)
    readers = Counter([*outputs, *(each for value in values for each in value.args)])
    deciding: set[Value] = set()
    for value in reversed(values):
        passes = maths.is_elementwise(value) or value.op in views.VIEWS
        if value.is_constant:
            if value.dtype is DType.F32 and passes and (value.op in _STEPS or value in deciding):
                deciding.update(value.args)
        elif value.op == "cast" and value.dtype in (DType.I32, DType.I64):
            deciding.update(each for each in value.args if each.dtype.is_float)
        elif value in deciding and maths.is_elementwise(
            value
        ):  # what has other readers is stored, so rounded
            deciding.update(each for each in value.args if each.dtype.is_float and readers[each] == 1)
    return rewritten(outputs, _exact, deciding) if deciding else list(outputs)


def _exact(value: Value) -> Value | None:
    is_rounded = value.dtype in (DType.F32, DType.F16, DType.BF16) and value.op not in ("cast", "where")
    if not is_rounded or not maths.is_elementwise(value) or (value.op == "trunc" and not value.is_constant):
        return None
    wide = [maths.cast(each, DType.F64) for each in value.args]
    return maths.cast(maths.elementwise(value.op, *wide, **value.options), value.dtype)
