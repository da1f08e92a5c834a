"""Ops that only move elements. Axes may be negative, and sizes may be arithmetic on dims.

A view of a view becomes one view where it can. A `permute` moves out of a `reshape`, where the next may
cancel it, and an `expand` out of both, so that a broadcast value keeps its small shape.
"""

from collections.abc import Sequence

from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, Size, canonical, combine, format_shape, format_size, quotient
from kimectl.importers.traced.dims import minus, plus, times
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.ir.ops.elementwise import broadcast_shapes

VIEWS = ("reshape", "permute", "slice", "expand")
_ENDLESS = 2**31 - 1  # exporters write "to the end" as the largest integer


def axis_of(axis: int, rank: int) -> int:
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise Unsupported(f"a tensor of {rank} axes has no axis {axis}")
    return int(axis) % max(rank, 1)


def broadcast(*shapes: Sequence[Size]) -> Shape:
    """NumPy's rule."""
    result: Shape = ()
    for shape in shapes:
        try:
            result = broadcast_shapes(
                result, tuple(shape), f"{format_shape(result)} and {format_shape(shape)}"
            )
        except InputError as error:
            raise Unsupported(str(error)) from None
    return result


def unexpanded(x: Value) -> Value:
    return x.args[0] if x.op == "expand" else x


def is_copy(x: Value) -> bool:
    """Whether it joins axes that lie apart, which no strides can do."""
    return x.op == "reshape" and x.args[0].op == "permute"


def with_rank(x: Value, rank: int) -> Value:
    """With axes of size 1 in front."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """x broadcast with `shape`. As in ONNX, a 1 there keeps x's size."""
    whole, x = broadcast(x.shape, [canonical(each) for each in shape]), unexpanded(x)
    if x.op != "number":
        x = with_rank(x, len(whole))
    return x if x.shape == whole else x.graph.make("expand", (x,), whole, x.dtype)


def groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes. Axes of size 1 are in none."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    found = []
    while left and right:
        counts = ((m, n) for m in range(1, len(left) + 1) for n in range(1, len(right) + 1))
        m, n = next(
            (
                (m, n)
                for m, n in counts
                if times(*(before[each] for each in left[:m])) == times(*(after[each] for each in right[:n]))
            ),
            (len(left), len(right)),
        )
        found.append((left[:m], right[:n]))
        left, right = left[m:], right[n:]
    return found


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """One size may be -1."""
    sizes, count = [canonical(each) for each in shape], times(*x.shape)
    if sizes.count(-1) == 1 and (rest := times(*(each for each in sizes if each != -1))) != 0:
        sizes[sizes.index(-1)] = -1 if (free := quotient(count, rest)) is None else free
    if -1 in sizes or times(*sizes) != count:
        raise Unsupported(f"{format_shape(x.shape)} does not fit {format_shape(shape)} at every size")
    if x.op == "reshape":
        x = x.args[0]
    if tuple(sizes) == x.shape:
        return x
    if unexpanded(x).op == "number":
        return expand(unexpanded(x), sizes)
    if x.op == "expand" and count != 0 and (small := _small_shape(x, tuple(sizes))) is not None:
        return expand(reshape(x.args[0], small), sizes)
    if x.op == "permute" and count != 0 and (order := _source_order(x, tuple(sizes))) is not None:
        return permute(reshape(x.args[0], [sizes[axis] for axis in order]), inverse(order))
    return x.graph.make("reshape", (x,), sizes, x.dtype)


def _source_order(x: Value, shape: Shape) -> list[int] | None:
    """The axes of `shape` as they lie in a permuted value's source, unless it joins axes that lie apart."""
    sources = x.options["axes"]
    lying = sorted((axis for axis in range(x.rank) if x.shape[axis] != 1), key=sources.__getitem__)
    runs = sorted(groups(x.shape, shape), key=lambda run: sources[run[0][0]])
    if [axis for before, _ in runs for axis in before] != lying:
        return None
    moved = (axis for _, after in runs for axis in after)
    return [axis if size == 1 else next(moved) for axis, size in enumerate(shape)]


def _small_shape(x: Value, shape: Shape) -> list[Size] | None:
    """What an expanded value's source becomes, unless the reshape mixes repeated axes with others."""
    small = list(shape)
    for before, after in groups(x.shape, shape):
        repeated = {x.args[0].shape[axis] == 1 for axis in before}
        if len(repeated) > 1:
            return None
        for axis in after if True in repeated else ():
            small[axis] = 1
    return small


def permute(x: Value, axes: Sequence[int]) -> Value:
    order = [axis_of(axis, x.rank) for axis in axes]
    if sorted(order) != list(range(x.rank)):
        raise Unsupported(f"{list(axes)} is no order of {x.rank} axes")
    shape = [x.shape[axis] for axis in order]
    if x.op == "permute":
        return permute(x.args[0], [x.options["axes"][axis] for axis in order])
    if (moved := [axis for axis in order if x.shape[axis] != 1]) == sorted(moved):
        return reshape(x, shape)
    if x.op == "expand":
        return expand(x.args[0] if x.args[0].op == "number" else permute(x.args[0], order), shape)
    return x.graph.make("permute", (x,), shape, x.dtype, {"axes": order})


def inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def transpose(x: Value, first: int = -2, second: int = -1) -> Value:
    order, first, second = list(range(x.rank)), axis_of(first, x.rank), axis_of(second, x.rank)
    if order:
        order[first], order[second] = second, first
    return permute(x, order)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    if order:
        order.insert(axis_of(target, x.rank), order.pop(axis_of(source, x.rank)))
    return permute(x, order)


def squeeze(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Of `axes`, or of all, it drops those of size 1."""
    chosen = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in axes]
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


def unsqueeze(x: Value, *axes: int) -> Value:
    """`axes` are places in the result."""
    shape = list(x.shape)
    for axis in sorted(axis_of(each, x.rank + len(axes)) for each in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def flatten(x: Value, first: int = 0, last: int = -1) -> Value:
    """The axes from `first` to `last`, both included, as one."""
    first, last = axis_of(first, x.rank), axis_of(last, x.rank)
    return reshape(x, [*x.shape[:first], times(*x.shape[first : last + 1]), *x.shape[last + 1 :]])


def sliced(x: Value, parts: Sequence[Sequence[Size]], shape: Sequence[Size]) -> Value:
    """Each axis has a start and a positive step in `parts`, which must stay inside it."""
    parts = [[start, 1 if count == 1 else step] for (start, step), count in zip(parts, shape, strict=True)]
    if tuple(shape) == x.shape and all(start == 0 for start, _ in parts):
        return x
    flat = x.args[0] if x.op == "reshape" else x
    if flat.op == "arange" and flat.shape[0] in x.shape and all(part == [0, 1] for part in parts):
        return reshape(x.graph.make("arange", (), [times(*shape)], x.dtype), shape)
    if x.op == "permute":
        back = inverse(x.options["axes"])
        source = sliced(x.args[0], [parts[axis] for axis in back], [shape[axis] for axis in back])
        return permute(source, x.options["axes"])
    if x.op == "slice":
        pairs = zip(x.options["parts"], parts, strict=True)
        joined = [[plus(a, times(b, step)), times(step, more)] for (a, step), (b, more) in pairs]
        return sliced(x.args[0], joined, shape)
    if x.op == "expand":
        if (source := x.args[0]).op != "number":
            kept = [size != 1 for size in source.shape]
            inner = [part if keep else [0, 1] for part, keep in zip(parts, kept, strict=True)]
            source = sliced(source, inner, [n if keep else 1 for n, keep in zip(shape, kept, strict=True)])
        return expand(source, shape)
    return x.graph.make("slice", (x,), shape, x.dtype, {"parts": parts})


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`count` elements from `start`, which is not negative. Nothing is clamped."""
    axis = axis_of(axis, x.rank)
    parts: list[list[Size]] = [[start, step] if each == axis else [0, 1] for each in range(x.rank)]
    return sliced(x, parts, [*x.shape[:axis], canonical(count), *x.shape[axis + 1 :]])


def _from_start(x: Value, extent: Size, place: Size) -> Size:
    if (is_ahead := x.graph.dims.at_most(0, place)) is None:
        raise Unsupported(f"the index {format_size(place)} is negative in some calls only")
    return place if is_ahead else plus(extent, place)


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    """As Python's `x[start:stop:step]` on one axis: it counts from the end, clamps, and may go backwards."""
    extent, dims = x.shape[axis_of(axis, x.rank)], x.graph.dims
    if not step:
        raise Unsupported("a slice's step is 0")

    def clamped(place: Size | None, default: Size, low: Size, high: Size) -> Size:
        if place is None:
            return default
        if isinstance(place, int) and abs(place) >= _ENDLESS:
            return high if place > 0 else low
        if isinstance(extent, int):  # as where a table of positions is cut to a call's length
            dims.limit(place, extent)
        return dims.smaller(dims.larger(_from_start(x, extent, place), low), high)

    if step < 0:
        last = plus(extent, -1)
        first, end = minus(last, clamped(start, last, -1, last)), minus(last, clamped(stop, -1, -1, last))
        x, step = flip(x, [axis]), -step
    else:
        # A start past a short call's end is left for the plan to refuse, since no axis may shrink.
        is_fixed = isinstance(start, int) and 0 <= start < _ENDLESS and not isinstance(extent, int)
        first = start if is_fixed and start is not None else clamped(start, 0, 0, extent)
        end = clamped(stop, extent, 0, extent)
    length = 0 if dims.at_most(end, first) else minus(end, first)
    return narrow(x, axis, first, _steps(length, min(step, _ENDLESS)), min(step, _ENDLESS))


def _steps(length: Size, step: int) -> Size:
    exact = quotient(length, step)
    return canonical(combine("cdiv", length, step)) if exact is None else exact


def select(x: Value, axis: int, index: Size) -> Value:
    """One element of an axis, which is dropped. A negative index counts from the end."""
    extent = x.shape[axis_of(axis, x.rank)]
    place = _from_start(x, extent, index)
    if x.graph.dims.at_most(extent, place) or x.graph.dims.at_most(place, -1):
        raise Unsupported(f"the index {format_size(index)} is outside an axis of {format_size(extent)}")
    return squeeze(narrow(x, axis, place, 1), [axis])


def split(x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    parts, start = [], canonical(0)
    for size in sizes:
        parts.append(narrow(x, axis, start, size))
        start = plus(start, size)
    return parts


def flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in (axis_of(each, x.rank) for each in axes if x.rank):
        if x.shape[axis] != 1:
            x = x.graph.make("flip", (x,), x.shape, x.dtype, {"axis": axis})
    return x


def concat(parts: Sequence[Value], axis: int) -> Value:
    """The parts have one dtype. Empty ones are dropped, whatever their rank."""
    parts = [part for part in parts if 0 not in part.shape] or [max(parts, key=lambda part: part.rank)]
    first, axis = parts[0], axis_of(axis, parts[0].rank)
    if len(parts) == 1:
        return first
    if len({(part.rank, part.dtype) for part in parts}) > 1:
        raise Unsupported("the parts differ in their dtype or their number of axes")
    shape = list(broadcast(*((*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts)))
    shape[axis] = 0
    for part in parts:
        shape[axis] = plus(shape[axis], part.shape[axis])
    return first.graph.make("concat", parts, shape, first.dtype, {"axis": axis})


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def tile(x: Value, repeats: Sequence[Size]) -> Value:
    """As `numpy.tile`."""
    x = with_rank(x, max(x.rank, len(repeats)))
    for axis, count in enumerate(repeats, x.rank - len(repeats)):
        x = _repeated(x, axis, count, axis)
    return x


def repeat_each(x: Value, axis: int, count: Size) -> Value:
    """As `numpy.repeat`."""
    axis = axis_of(axis, x.rank)
    return _repeated(x, axis, count, axis + 1)


def _repeated(x: Value, axis: int, count: Size, place: int) -> Value:
    spread = expand(unsqueeze(x, place), [*x.shape[:place], count, *x.shape[place:]])
    return flatten(spread, axis, axis + 1)
