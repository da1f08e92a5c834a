"""The ATen ops that make tensors, or move their elements."""

import math
from collections.abc import Sequence

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size
from kimectl.importers.exported.table import Call, define, fixed_sizes, handles
from kimectl.importers.traced import images, maths, views
from kimectl.importers.traced.dims import minus, plus
from kimectl.importers.traced.graph import Unsupported, Value

# Their result is their argument, or is converted from it. The graph's reader does the converting.
SAME = (
    "alias alias_copy clone contiguous detach lift_fresh lift_fresh_copy positive resolve_conj resolve_neg "
    "to _to_copy type_as"
)
DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout"

define(SAME, lambda c: c.x)
define("permute permute_copy", lambda c: views.permute(c.x, c["dims"]))
define("transpose transpose_copy swapaxes swapdims", lambda c: views.transpose(c.x, c[1], c[2]))
define("t t_copy numpy_T", lambda c: views.permute(c.x, range(c.x.rank)[::-1]))
define("mT", lambda c: views.transpose(c.x))
define("expand expand_copy expand_as broadcast_to", lambda c: views.expand(c.x, c.shape))
define("broadcast_tensors", lambda c: [views.expand(each, c.shape) for each in c[0]])
define("select select_copy", lambda c: views.select(c.x, c["dim"], c["index"]))
define("unbind unbind_copy", lambda c: [views.select(c.x, c["dim"], i) for i in range(len(c.example))])
define("flip", lambda c: views.flip(c.x, c["dims"]))
define("repeat tile", lambda c: views.tile(c.x, c[1]))
define("stack", lambda c: views.stack([maths.cast(each, c.dtype) for each in c[0]], c["dim"]))
define("embedding", lambda c: maths.take(c["weight"], c["indices"]))
define("gather", lambda c: maths.gather(c.x, c["index"], c["dim"]))
define("index_select", lambda c: maths.take(views.with_rank(c.x, max(c.x.rank, 1)), c["index"], c["dim"]))
define("tril", lambda c: maths.triangle(c.x, c["diagonal"], upper=False))
define("triu", lambda c: maths.triangle(c.x, c["diagonal"], upper=True))
define("zeros zeros_like new_zeros zero empty empty_like new_empty", lambda c: c.filled(c.shape, 0))
define("empty_strided new_empty_strided empty_permuted", lambda c: c.filled(c.shape, 0))
define("ones ones_like new_ones", lambda c: c.filled(c.shape, 1))
define("full full_like new_full", lambda c: c.filled(c.shape, c["fill_value"]))
define("fill copy", lambda c: c.filled(c.shape, c[1]))
define("scalar_tensor", lambda c: c.filled((), c[0]))


@handles(DROPOUTS)
def _dropout(c: Call) -> Value:
    if c["train"] is not False and c["p"]:
        raise Unsupported("it is random in training; call the module's eval() before exporting it")
    return c.x


@handles(
    "view view_copy _unsafe_view reshape _reshape_alias view_as reshape_as flatten unflatten ravel "
    "squeeze squeeze_copy unsqueeze unsqueeze_copy"
)
def _reshape(c: Call) -> Value:
    if c.overload == "dtype" and c.dtype is not c.x.dtype:
        raise Unsupported("a spec cannot read a tensor's bits as another dtype")
    return views.reshape(c.x, c.shape)


@handles("movedim moveaxis")
def _move(c: Call) -> Value:
    sources, targets = ([views.axis_of(axis, c.x.rank) for axis in c.integers(i)] for i in (1, 2))
    order = [axis for axis in range(c.x.rank) if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return views.permute(c.x, order[: c.x.rank])


@handles("slice slice_copy")
def _slice(c: Call) -> Value:
    (step,), start, count = c.integers("step"), c["start"] or 0, c.shape[c["dim"]]
    extent = c.x.shape[c["dim"]]
    if isinstance(count, int) and count and isinstance(start, int) and not isinstance(extent, int):
        # PyTorch has taken every call to be long enough, and the plan refuses one that is not.
        return views.narrow(c.x, c["dim"], plus(extent, start) if start < 0 else start, count, step)
    return views.slice_axis(c.x, c["dim"], c["start"], c["end"], step)


@handles("narrow narrow_copy")
def _narrow(c: Call) -> Value:
    if isinstance(start := c["start"], Value):
        raise Unsupported("its start is a tensor")
    is_back = isinstance(start, int) and start < 0
    return views.narrow(c.x, c["dim"], plus(c.x.shape[c["dim"]], start) if is_back else start, c["length"])


@handles("split split_copy split_with_sizes split_with_sizes_copy chunk unsafe_split unsafe_chunk")
def _split(c: Call) -> list[Value]:
    return views.split(c.x, c["dim"], [shape[c["dim"]] for shape in c.shapes()])


@handles("cat concat concatenate")
def _concat(c: Call) -> Value:
    return views.concat([maths.cast(each, c.dtype) for each in c[0]], c["dim"])


@handles("roll")
def _roll(c: Call) -> Value:
    x = c.x if c["dims"] else views.flatten(c.x)
    for shift, axis in zip(c.integers("shifts"), c["dims"] or [0], strict=True):
        (extent,) = fixed_sizes([x.shape[axis]])
        x = views.concat(views.split(x, axis, [extent - shift % extent, shift % extent])[::-1], axis)
    return views.reshape(x, c.x.shape)


@handles("repeat_interleave")
def _repeat_each(c: Call) -> Value:
    if c.overload != "self_int":
        raise Unsupported("its counts are a tensor")
    if c["dim"] is None:
        return views.repeat_each(views.flatten(c.x), 0, c["repeats"])
    return views.repeat_each(c.x, c["dim"], c["repeats"])


@handles("diff")
def _differences(c: Call) -> Value:
    parts = (c["prepend"], c.x, c["append"])
    x = views.concat([maths.cast(each, c.dtype) for each in parts if each is not None], c["dim"])
    for _ in range(c["n"]):
        later, earlier = (views.narrow(x, c["dim"], at, minus(x.shape[c["dim"]], 1)) for at in (1, 0))
        x = maths.elementwise("xor" if x.dtype is DType.BOOL else "sub", later, earlier)
    return x


@handles("unfold unfold_copy")
def _windows(c: Call) -> Value:
    if not c.x.rank:
        return views.reshape(c.x, c.shape)
    axis, size, step = views.axis_of(c["dimension"], c.x.rank), c["size"], c["step"]
    starts, within = (maths.arange(c.graph, 0, count, 1, DType.I64) for count in (c.shape[axis], size))
    return views.move_axis(maths.take(c.x, views.unsqueeze(starts, 1) * step + within, axis), axis + 1, -1)


@handles("diagonal diagonal_copy")
def _diagonal(c: Call) -> Value:
    pair = [views.axis_of(c[name], c.x.rank) for name in ("dim1", "dim2")]
    x = views.permute(c.x, [*(axis for axis in range(c.x.rank) if axis not in pair), *pair])
    (columns,), offset = fixed_sizes(x.shape[-1:]), c["offset"]
    return views.narrow(views.flatten(x, -2), -1, max(offset, -offset * columns), c.shape[-1], columns + 1)


@handles("index _unsafe_index")
def _index(c: Call) -> Value:
    given = {axis: ids for axis, ids in enumerate(c["indices"]) if ids is not None}
    if any(ids.dtype in (DType.BOOL, DType.U8) for ids in given.values()):
        raise Unsupported("the size of its result depends on a mask's values")
    (first, *_), rank = given, max(ids.rank for ids in given.values())
    if len(given) == 1:
        return maths.take(c.x, given[first], first, wrap=True)
    others = [axis for axis in range(c.x.rank) if axis not in given]
    found = maths.index(views.permute(c.x, [*given, *others]), list(given.values()))
    if list(given) != list(range(first, first + len(given))):
        return found
    return views.permute(found, [*range(rank, rank + first), *range(rank), *range(rank + first, found.rank)])


@handles("index_put")
def _assigned(c: Call) -> Value:
    """Only `x[mask] = one value`, which is a `where`."""
    masks, value = [each for each in c["indices"] if each is not None], c["values"]
    if len(masks) > 1 or masks[0].dtype is not DType.BOOL or set(value.shape) - {1}:
        raise Unsupported("a spec has no scatter")
    before = c["indices"].index(masks[0])
    mask = views.reshape(masks[0], [*masks[0].shape, *[1] * (c.x.rank - before - masks[0].rank)])
    value = views.reshape(value, [])
    return maths.where(mask, c.x + value if c["accumulate"] else value, c.x, c.dtype)


def _replaced(x: Value, part: Value, axis: int, start: Size, step: int) -> Value:
    count, extent, part = part.shape[axis], x.shape[axis], maths.cast(part, x.dtype)
    if step == 1 or count in (0, 1):
        end = plus(start, count)
        around = views.narrow(x, axis, 0, start), views.narrow(x, axis, end, minus(extent, end))
        return views.concat([around[0], part, around[1]], axis)
    (last,) = fixed_sizes([minus(count, 1)])
    places = maths.arange(x.graph, 0, extent, 1, DType.I64) - start
    ids = maths.clamp(maths.elementwise("floor_divide", places, step), 0, last)
    is_hit = maths.elementwise("equal", ids * step, places)
    is_hit = views.reshape(is_hit, [extent, *[1] * (x.rank - 1 - views.axis_of(axis, x.rank))])
    return maths.where(is_hit, maths.take(part, ids, axis), x)


@handles("slice_scatter")
def _slice_scatter(c: Call) -> Value:
    start = minus(c.x.shape[c["dim"]], views.slice_axis(c.x, c["dim"], c["start"], None).shape[c["dim"]])
    return _replaced(c.x, c["src"], c["dim"], start, *c.integers("step"))


@handles("select_scatter")
def _select_scatter(c: Call) -> Value:
    start = minus(c.x.shape[c["dim"]], views.slice_axis(c.x, c["dim"], c["index"], None).shape[c["dim"]])
    return _replaced(c.x, views.unsqueeze(c["src"], c["dim"]), c["dim"], start, 1)


@handles("arange")
def _arange(c: Call) -> Value:
    ends = [c[name] for name in ("start", "end", "step")]
    if any(isinstance(each, Value) for each in ends):
        raise Unsupported("a range of fractions needs fixed ends")
    if not c.dtype.is_float and any(isinstance(each, float) and each % 1 for each in ends):
        raise Unsupported("a range of integers needs whole numbers")
    return maths.arange(c.graph, c["start"] or 0, c["end"], c.number("step", 1), c.dtype)


@handles("linspace")
def _linspace(c: Call) -> Value:
    (steps,), start, end = c.integers("steps"), c.number("start"), c.number("end")
    if not c.dtype.is_float:
        raise Unsupported("a spec has it for floats only")
    places = maths.arange(c.graph, 0, steps, 1, DType.F64)
    return places * ((end - start) / max(steps - 1, 1)) + start


@handles("eye")
def _eye(c: Call) -> Value:
    rows, columns = (maths.arange(c.graph, 0, size, 1, DType.I32) for size in c.shape)
    return maths.elementwise("equal", views.unsqueeze(rows, 1), columns)


@handles("one_hot")
def _one_hot(c: Call) -> Value:
    return maths.elementwise(
        "equal", views.unsqueeze(c.x, -1), maths.arange(c.graph, 0, c.shape[-1], 1, c.dtype)
    )


def _padded(c: Call, mode: str) -> Value:
    counts = c.integers(1)
    pairs = [(0, 0)] * (c.x.rank - len(counts) // 2) + [*zip(counts[::2], counts[1::2], strict=True)][::-1]
    if math.isnan(value := c.number("value")):
        raise Unsupported("a spec cannot pad with NaN")
    return images.pad(c.x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode), value)


define("pad", lambda c: _padded(c, c["mode"]))
define("constant_pad_nd", lambda c: _padded(c, "constant"))
define("reflection_pad1d reflection_pad2d reflection_pad3d", lambda c: _padded(c, "reflect"))
define("replication_pad1d replication_pad2d replication_pad3d", lambda c: _padded(c, "edge"))


def _rearranged(x: Value, split: Sequence[Size], order: Sequence[int], shape: Sequence[Size]) -> Value:
    """Of its last three axes."""
    lead = x.rank - 3
    x = views.reshape(x, [*x.shape[:lead], *split])
    return views.reshape(views.permute(x, [*range(lead), *(lead + axis for axis in order)]), shape)


@handles("pixel_shuffle")
def _pixel_shuffle(c: Call) -> Value:
    return _rearranged(c.x, [c.shape[-3], c[1], c[1], *c.x.shape[-2:]], [0, 3, 1, 4, 2], c.shape)


@handles("pixel_unshuffle")
def _pixel_unshuffle(c: Call) -> Value:
    return _rearranged(c.x, [c.x.shape[-3], c.shape[-2], c[1], c.shape[-1], c[1]], [0, 2, 4, 1, 3], c.shape)


@handles("channel_shuffle")
def _channel_shuffle(c: Call) -> Value:
    groups = views.reshape(c.x, [c.x.shape[0], c["groups"], -1, *c.x.shape[2:]])
    return views.reshape(views.transpose(groups, 1, 2), c.x.shape)
