"""Recognising rotary position embeddings.

The turn is recognised by its form. Its cosines and sines are recognised by their values, so they may be
computed in the model or come from a constant table.
"""

from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import Size, fixed, resolve
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.constants import dims_in, follows_sizes
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Reads, Value, in_order
from kimectl.importers.traced.known import at_sizes
from kimectl.importers.traced.rewriting import either_way, remade, uncast

_TABLE_OPS = (*views.VIEWS, "cast", "concat", "mul", "cos", "sin", "embedding", "index_select")
_MOST_ELEMENTS = 1 << 25
_TRIED_POSITIONS = 8


@dataclass(frozen=True)
class _Angles:
    positions: Value  # with the tables' axes but the last
    frequencies: Array  # one for each of the tables' columns
    scale: float


def recognise(value: Value) -> Value | None:
    if not value.dtype.is_float or value.rank < 2 or not isinstance(value.shape[-1], int):
        return None
    return _by_rotated_copy(value) or _by_halves(value) or _with_rest(value)


def signs_after_joining(value: Value) -> Value | None:
    """In a rotation that is not recognised, `concat([-second, first])` would store the negated half."""
    if value.op != "concat" or value.options["axis"] != value.rank - 1 or not value.dtype.is_float:
        return None
    parts = [each.args[0] if each.op == "neg" else each for each in value.args]
    if parts == list(value.args) or any(each.op not in views.VIEWS for each in parts):
        return None
    if not isinstance(value.shape[-1], int):
        return None
    signs = [np.full(fixed(each.shape[-1]), -1.0 if each.op == "neg" else 1.0) for each in value.args]
    return views.concat(parts, -1) * value.graph.constant(np.concatenate(signs), value.dtype)


def _halves(value: Value) -> tuple[Value, Value, bool] | None:
    """What gives the first and the second of each pair, and whether the pairs are neighbours."""
    joined = value.args[0] if value.op == "reshape" else value
    if joined.op != "concat" or len(joined.args) != 2 or joined.options["axis"] != joined.rank - 1:
        return None
    first, second = joined.args
    if first.shape != second.shape or (joined is not value and first.shape[-1] != 1):
        return None
    shape = (*value.shape[:-1], -1)
    return uncast(views.reshape(first, shape)), uncast(views.reshape(second, shape)), joined is not value


def _widened(part: Value, size: Size) -> Value | None:
    """Of a slice: `size` neighbours along the last axis from where it starts, which may not all exist."""
    cut, order = (part.args[0], part.options["axes"]) if part.op == "permute" else (part, range(part.rank))
    if cut.op != "slice":
        return None
    parts, shape = list(cut.options["parts"]), list(cut.shape)
    parts[order[-1]], shape[order[-1]] = [parts[order[-1]][0], 1], size
    return views.permute(views.sliced(cut.args[0], parts, shape), order)


def _whole(first: Value, second: Value, is_interleaved: bool) -> Value | None:
    """The tensor whose pairs these are."""
    if not isinstance(half := first.shape[-1], int) or not (x := _widened(first, 2 * half)):
        return None
    step = 2 if is_interleaved else 1
    own = [views.narrow(x, -1, start, half, step) for start in (0, 1 if is_interleaved else half)]
    return x if own == [first, second] else None


def _by_rotated_copy(value: Value) -> Value | None:
    """`x * cos + concat([-second, first]) * sin`"""
    for straight, crossed in either_way(value, "add"):
        for turned, sin in either_way(crossed, "mul"):
            if not (halves := _halves(turned)) or halves[0].op != "neg":
                continue
            negated, first, is_interleaved = halves
            x = _whole(first, uncast(negated.args[0]), is_interleaved)
            for cos in (other for own, other in either_way(straight, "mul") if x and own is uncast(x)):
                if x and x.shape == value.shape and (angles := _angles(cos, sin)):
                    each = angles.frequencies
                    a, b = (each[::2], each[1::2]) if is_interleaved else np.array_split(each, 2)
                    if len(each) == x.shape[-1] and np.array_equal(a, b):
                        return _rope(x, angles, a, is_interleaved, value.dtype)
    return None


def _by_halves(value: Value) -> Value | None:
    """`concat([first * cos - second * sin, second * cos + first * sin])`"""
    if not (halves := _halves(value)) or halves[0].op != "sub":
        return None
    low, high, is_interleaved = halves
    for first, cos in either_way(uncast(low.args[0]), "mul"):
        for second, sin in either_way(uncast(low.args[1]), "mul"):
            terms = ((either_way(a, "mul"), either_way(b, "mul")) for a, b in either_way(high, "add"))
            if any((second, cos) in a and (first, sin) in b for a, b in terms):
                x = _whole(first, second, is_interleaved)
                if x and x.shape == value.shape and (angles := _angles(cos, sin)):
                    fits = 2 * len(angles.frequencies) == x.shape[-1]
                    return _rope(x, angles, angles.frequencies, is_interleaved, value.dtype) if fits else None
    return None


def _with_rest(value: Value) -> Value | None:
    """A rotation of a head's first columns, joined again with the others."""
    if value.op != "concat" or len(value.args) != 2 or value.options["axis"] != value.rank - 1:
        return None
    turned, rest = value.args
    order = turned.options["axes"] if turned.op == "permute" else list(range(turned.rank))
    rope = turned.args[0] if turned.op == "permute" else turned
    if rope.op != "rope" or order[-1] != value.rank - 1 or "size" in rope.options:
        return None
    size, x = rope.shape[-1], _widened(rope.args[0], value.shape[-1])
    if not x or views.permute(x, order).shape != value.shape:
        return None
    if views.narrow(x, -1, 0, size) is not rope.args[0]:
        return None
    if views.permute(views.narrow(x, -1, size, rest.shape[-1]), order) is not rest:
        return None
    options = {**rope.options, **({} if rope.keywords else {"size": size})}
    whole = x.graph.make("rope", (x, *rope.args[1:]), x.shape, value.dtype, options, rope.keywords)
    return views.permute(whole, order)


def _rope(x: Value, angles: _Angles, frequencies: Array, is_interleaved: bool, dtype: DType) -> Value | None:
    graph, positions = x.graph, views.with_rank(angles.positions, x.rank - 1)
    if not frequencies.any():
        return None
    shared = [axis for axis, size in enumerate(positions.shape) if size == 1]
    if not shared:
        rotated = _rope(views.unsqueeze(x, 0), angles, frequencies, is_interleaved, dtype)
        return rotated and views.reshape(rotated, x.shape)
    moved = views.move_axis(x, shared[-1], -2)
    options: dict[str, object] = {"interleaved": True} if is_interleaved else {}
    if abs(angles.scale - 1) > 1e-6:
        options["scale"] = angles.scale
    args = [moved, views.squeeze(positions, shared[-1:])]
    count = len(frequencies)
    theta = (
        float(f"{frequencies[-1] ** (-count / (count - 1)):.5g}")
        if count > 1 and frequencies[-1] > 0
        else 1.0
    )
    if np.allclose(frequencies, theta ** (-np.arange(count) / count), rtol=1e-6, atol=0):
        options["theta"] = theta
    elif (listed := graph.constant(frequencies, DType.F32)).op == "constant":
        args.append(listed)
    else:
        return None
    rotated = graph.make("rope", args, moved.shape, dtype, options, ["frequencies"][: len(args) - 2])
    return views.move_axis(rotated, -2, shared[-1])


def _unrounded(table: Value) -> Value:
    table = uncast(table)
    return remade(table, [_unrounded(table.args[0])]) if table.op in views.VIEWS else table


def _angles(cos: Value, sin: Value) -> _Angles | None:
    memo = cos.graph.memo
    if (key := ("angles", cos, sin)) not in memo:
        is_table = cos.shape == sin.shape and cos.rank and Reads.WEIGHTS not in cos.reads | sin.reads
        memo[key] = _fitted(_unrounded(cos), _unrounded(sin)) if is_table else None
    found: _Angles | None = memo[key]
    return found


def _fitted(cos: Value, sin: Value) -> _Angles | None:
    graph, lead = cos.graph, cos.shape[:-1]
    steps = in_order([cos, sin], lambda each: each.is_constant or not each.dtype.is_float)
    sources = {arg for each in steps for arg in each.args if not (arg.is_constant or arg.dtype.is_float)}
    if any(each.op not in _TABLE_OPS for each in steps) or len(sources) > 1:
        return None
    given = next(iter(sources), None)
    behind = in_order([cos, sin], lambda each: each is given)
    if any(follows_sizes(each, offsets=False) for each in behind):
        return None  # as where long calls have other frequencies
    sizes = [size for size in lead if size != 1]
    if (times(*given.shape) != times(*lead)) if given else len(sizes) != 1:
        return None

    def turns(dims: dict[str, int], places: Array | None = None) -> Array | None:
        """As complex numbers, with a row for each position."""
        fed = {given: places.reshape(resolve(given.shape, dims))} if given and places is not None else {}
        parts = [at_sizes(each, dims, _MOST_ELEMENTS, fed) for each in (cos, sin)]
        if parts[0] is None or parts[1] is None:
            return None
        return np.asarray(parts[0].astype(np.float64) + 1j * parts[1]).reshape(-1, parts[0].shape[-1])

    small = {name: min(low + 2, graph.dims.largest[name]) for name, low in graph.dims.lowest.items()}
    tried: list[tuple[Array, Array | None]] = []
    for dims in (small, small) if given else (graph.dims.largest, small):
        count = int(np.prod(resolve(lead, dims)))
        places = np.arange(count)
        if given:
            places = (
                np.random.default_rng(0).integers(0, _TRIED_POSITIONS, count) if tried else places * 0 + 1
            )
        tried.append((places, turns(dims, places)))
    places, table = tried[0]
    if table is None or 1 not in places:
        return None
    step = table[int(np.argmax(places == 1))]
    frequencies, scale = np.angle(step), float(np.abs(step).mean())
    if given and not _is_linear(steps, frequencies, scale):
        return None
    for places, table in tried:
        if table is None or not _turns_by(table, places, frequencies, scale):
            return None
    if not given:
        graph.dims.rely_on_largest(dims_in(behind))
    positions = given or maths.arange(graph, 0, sizes[0], 1, DType.I32)
    return _Angles(views.reshape(positions, lead), frequencies, scale)


def _turns_by(table: Array, places: Array, frequencies: Array, scale: float) -> bool:
    """To within the rounding of the angles to f32."""
    angles = places[:, None] * frequencies
    return bool((np.abs(table - scale * np.exp(1j * angles)) <= scale * (1e-6 + 5e-7 * np.abs(angles))).all())


def _is_linear(steps: list[Value], frequencies: Array, scale: float) -> bool:
    """Whether the rows of any table that the positions index go on as the first ones do."""
    for step in steps:
        if step.op in ("embedding", "index_select") and not all(each.dtype.is_float for each in step.args):
            table = step.args[step.op == "embedding"]
            if table.is_constant and not step.args[step.op != "embedding"].is_constant:
                rows = at_sizes(table, table.graph.dims.largest, _MOST_ELEMENTS)
                if rows is None or rows.ndim != 2 or len(rows) < 3 or step.options.get("axis"):
                    return False
                # A sampled sine, of any phase, has x[n - 1] + x[n + 1] = 2 cos(f) x[n].
                sums, middle = rows[:-2].astype(np.float64) + rows[2:], rows[1:-1].astype(np.float64)
                factor = (sums * middle).sum(0) / np.maximum((middle * middle).sum(0), 1e-300)
                if np.abs(sums - factor * middle).max() > scale * (
                    1e-5 + 1e-6 * len(rows) * frequencies.max()
                ):
                    return False
    return True
