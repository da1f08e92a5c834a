"""Gathers, scatters to known places, and one-hot rows. Negative indices count from the end."""

import math

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import Size
from kimectl.importers.onnx.call import MOST_FOLDED, Call, translates
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import plus, times
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.known import fixed

_REDUCTIONS = {"none": "", "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}
_MOST_REPEATS, _MOST_DEPTH = 16, 8


def _steps(ids: Value, depth: int = 0) -> list[Size] | None:
    """If `ids` is a sum of multiples of ranges, what it grows by along each axis."""
    if ids.op == "arange":
        return [1]
    if depth > _MOST_DEPTH or ids.op not in ("reshape", "add", "mul") or ids.dtype.is_float:
        return None
    parts = [_steps(each, depth + 1) for each in ids.args]
    if ids.op == "reshape":
        old, new = ([size for size in each.shape if size != 1] for each in (ids.args[0], ids))
        if parts[0] is None or old != new:
            return None
        kept = [step for step, size in zip(parts[0], ids.args[0].shape, strict=True) if size != 1]
        return [0 if size == 1 else kept.pop(0) for size in ids.shape]
    aligned: list[list[Size]] = []
    for steps, each in zip(parts, ids.args, strict=True):
        if steps is not None:
            aligned.append([0] * (ids.rank - each.rank))
            aligned[-1] += [0 if size == 1 else step for step, size in zip(steps, each.shape, strict=True)]
    if ids.op == "add":
        return list(map(plus, *aligned)) if len(aligned) == 2 else None
    factors = [each.options["value"] for each in ids.args if each.op == "number"]
    return [times(step, factors[0]) for step in aligned[0]] if aligned and factors else None


def _counts_all(ids: Value, extent: Size) -> bool:
    """Whether it is 0, 1, 2 and so on up to `extent`, as where an exporter spells `mask[rows, columns]`."""
    if times(*ids.shape) != extent or (steps := _steps(ids)) is None:
        return False
    return all(size == 1 or steps[at] == times(*ids.shape[at + 1 :]) for at, size in enumerate(ids.shape))


@translates("Gather")
def _gather(call: Call) -> Value:
    x, ids = call[0], call[1]
    axis = views.axis_of(call.integer("axis", 0), x.rank)
    if _counts_all(ids, x.shape[axis]):
        return views.reshape(x, [*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :]])
    return maths.take(x, ids, axis, wrap=True)


@translates("GatherElements")
def _gather_elements(call: Call) -> Value:
    x, ids, axis = call[0], call[1], call.integer("axis", 0)
    if (same := views.unexpanded(x)).op == "number":  # as token types that are all 0
        return views.expand(same, ids.shape)
    return maths.gather(x, ids, axis, wrap=True)


@translates("GatherND")
def _gather_nd(call: Call) -> Value:
    x, tuples, shared = call[0], call[1], call.integer("batch_dims", 0)
    (count,) = fixed(tuples.shape[-1:], "the last axis of its indices")
    if not 0 <= shared < tuples.rank or shared + count > x.rank:
        raise Unsupported("its indices address more axes than its data has")
    outer = tuples.shape[:-1]
    if tuples.op == "concat" and tuples.options["axis"] == len(outer) and len(tuples.args) == count:
        ids = [views.squeeze(each, [-1]) for each in tuples.args]
    else:
        ids = [views.select(tuples, -1, index) for index in range(count)]
    batches = [
        views.reshape(maths.arange(call.graph, 0, size, 1, DType.I64), [size, *[1] * (len(outer) - axis - 1)])
        for axis, size in enumerate(outer[:shared])
    ]
    return views.expand(maths.index(x, [*batches, *ids]), [*outer, *x.shape[shared + count :]])


def _places(call: Call) -> Array:
    places = call.array(1, "its indices", MOST_FOLDED)
    fixed(
        [each for each in places.flat if isinstance(each, str | tuple)] if places.dtype == object else [],
        "its indices",
    )
    return places.astype(np.int64)


def _flat_places(places: list[Array], extents: list[int]) -> Array:
    if math.prod(extents) > MOST_FOLDED:
        raise Unsupported(f"the axes that it addresses pass the limit of {MOST_FOLDED:,} places")
    if any(((each < -extent) | (each >= extent)).any() for each, extent in zip(places, extents, strict=True)):
        raise Unsupported("an index is outside its axis")
    return np.asarray(np.ravel_multi_index(places, extents, mode="wrap")).reshape(-1)


def _scattered(call: Call, rows: Value, places: Array, updates: Value) -> Value:
    """Each round takes one update to each place that has any left."""
    reduction, (count,) = (
        _REDUCTIONS[call.choice("reduction", *_REDUCTIONS)],
        fixed(rows.shape[:1], "its data"),
    )
    waiting = np.arange(len(places))[::-1]  # with no reduction, the last one wins
    for _ in range(_MOST_REPEATS):
        targets, firsts = np.unique(places[waiting], return_index=True)
        sources = np.full(count, -1, np.int32)
        sources[targets] = waiting[firsts]
        chosen = call.graph.constant(sources)
        new = maths.take(updates, maths.clamp(chosen, 0))
        is_hit = views.reshape(maths.elementwise("greater_equal", chosen, 0), [count, *[1] * (rows.rank - 1)])
        rows = maths.where(is_hit, maths.elementwise(reduction, rows, new) if reduction else new, rows)
        waiting = np.delete(waiting, firsts)
        if not (reduction and len(waiting)):
            return rows
    raise Unsupported(f"more than {_MOST_REPEATS} updates go to one place")


@translates("ScatterND")
def _scatter_nd(call: Call) -> Value:
    x, tuples = call[0], _places(call)
    count, rest = tuples.shape[-1], x.shape[tuples.shape[-1] :]
    places = _flat_places(
        list(np.moveaxis(tuples, -1, 0)), fixed(x.shape[:count], "the axes that it addresses")
    )
    rows, updates = views.reshape(x, [-1, *rest]), views.reshape(call[2], [len(places), *rest])
    return views.reshape(_scattered(call, rows, places, updates), x.shape)


@translates("ScatterElements", "Scatter")
def _scatter_elements(call: Call) -> Value:
    x, ids = call[0], _places(call)
    grid: list[Array] = list(np.indices(ids.shape, sparse=True))
    grid[views.axis_of(call.integer("axis", 0), x.rank)] = ids
    places = _flat_places(list(np.broadcast_arrays(*grid)), fixed(x.shape, "its data"))
    updates = views.reshape(call[2], [len(places)])
    return views.reshape(_scattered(call, views.reshape(x, [-1]), places, updates), x.shape)


@translates("OneHot")
def _one_hot(call: Call) -> Value:
    (depth,), values = call.sizes(1, "its depth"), call[2]
    ids = maths.cast(call[0], DType.I64)
    ids = views.unsqueeze(maths.wrap_ids(ids, depth) if call.opset >= 11 else ids, -1)
    is_hot = maths.elementwise("equal", ids, maths.arange(call.graph, 0, depth, 1, DType.I64))
    rows = maths.where(is_hot, views.select(values, 0, 1), views.select(values, 0, 0))
    return views.move_axis(rows, -1, call.integer("axis", -1))
