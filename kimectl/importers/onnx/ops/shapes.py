"""The ops that read shapes, make tensors from them, or move elements."""

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, format_size, quotient
from kimectl.importers.onnx.call import Call, element_type, translates
from kimectl.importers.traced import images, maths, views
from kimectl.importers.traced.dims import minus, plus, times
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.known import fixed


def offset_within(offset: Size) -> Size:
    """An offset from a diagonal that is past every matrix, as one that an i32 can add."""
    return max(-(2**30), min(offset, 2**30)) if isinstance(offset, int) else offset


def _extents(call: Call, index: int, what: str) -> list[Size]:
    sizes = call.sizes(index, what)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Unsupported(f"{what} has a negative size")
    return sizes


@translates("Shape")
def _shape(call: Call) -> Value:
    shape = call[0].shape
    return call.graph.sizes(shape[call.integer("start", 0) : call.integer("end", len(shape))])


@translates("Size")
def _size(call: Call) -> Value:
    return call.graph.number(times(*call[0].shape), DType.I64)


@translates("ConstantOfShape")
def _constant_of_shape(call: Call) -> Value:
    value = call.tensor("value") if call.states("value") else np.zeros((), np.float32)
    return views.expand(call.graph.constant(value.reshape(())), _extents(call, 0, "its shape"))


@translates("Range")
def _range(call: Call) -> Value:
    call.ignore("stash_type")
    dtype = call[0].dtype
    (start,), (stop,) = (call.array(index, "its ends").reshape(-1).tolist() for index in (0, 1))
    (step,) = call.numbers(2, "its step")
    return maths.arange(call.graph, start, stop, step if dtype.is_float else int(step), dtype)


@translates("EyeLike")
def _eye_like(call: Call) -> Value:
    rows, columns = (maths.arange(call.graph, 0, size, 1, DType.I32) for size in call[0].shape)
    offset = offset_within(call.integer("k", 0))
    diagonal = maths.elementwise("equal", views.unsqueeze(rows, 1) + offset, columns)
    return maths.cast(
        diagonal, element_type(call.integer("dtype")) if call.states("dtype") else call[0].dtype
    )


@translates("Trilu")
def _trilu(call: Call) -> Value:
    (diagonal,) = call.sizes(1, "its diagonal") if call.has(1) else [0]
    return maths.triangle(call[0], offset_within(diagonal), call.flag("upper", True))


@translates("Reshape")
def _reshape(call: Call) -> Value:
    x, sizes = call[0], call.sizes(1, "its shape")
    if not call.flag("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if any(isinstance(size, int) and size < -1 for size in sizes):
        raise Unsupported("its shape has a negative size")
    return views.reshape(x, sizes)


@translates("Flatten")
def _flatten(call: Call) -> Value:
    x, axis = call[0], call.integer("axis", 1)
    return views.reshape(x, [times(*x.shape[:axis]), times(*x.shape[axis:])])


@translates("Squeeze")
def _squeeze(call: Call) -> Value:
    x, axes = call[0], call.listed(1, "axes")
    if not axes:  # then the number of axes would depend on the call
        fixed(
            [size for size in x.shape if not call.graph.dims.at_most(2, size)],
            "with no axes given, its input",
        )
        return views.squeeze(x)
    sizes = [x.shape[views.axis_of(axis, x.rank)] for axis in axes]
    if set(fixed(sizes, "an axis that it drops")) != {1}:
        raise Unsupported("it drops an axis whose size is not 1")
    return views.squeeze(x, axes)


@translates("Unsqueeze")
def _unsqueeze(call: Call) -> Value:
    return views.unsqueeze(call[0], *call.listed(1, "axes") or ())


@translates("Transpose")
def _transpose(call: Call) -> Value:
    return views.permute(call[0], call.integers("perm", range(call[0].rank)[::-1]))


@translates("Expand")
def _expand(call: Call) -> Value:
    return views.expand(call[0], _extents(call, 1, "its shape"))


@translates("Tile")
def _tile(call: Call) -> Value:
    return views.tile(call[0], _extents(call, 1, "its repeats"))


@translates("Concat")
def _concat(call: Call) -> Value:
    return views.concat(call.operands(), call.integer("axis"))


@translates("Slice")
def _slice(call: Call) -> Value:
    x = call[0]
    starts = call.sizes(1, "its starts") if call.opset >= 10 else call.integers("starts")
    ends = call.sizes(2, "its ends") if call.opset >= 10 else call.integers("ends")
    axes, steps = call.listed(3, "axes") or range(len(starts)), call.listed(4, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = x.shape[views.axis_of(axis, x.rank)]
        # Going backwards from before the first element, Python takes nothing, and ONNX takes that element.
        if step < 0 and call.graph.dims.at_most(plus(start, extent), -1):
            start = 0
        x = views.slice_axis(x, axis, start, end, step)
    return x


@translates("Split")
def _split(call: Call) -> list[Value]:
    x, axis, count = call[0], call.integer("axis", 0), call.output_count
    extent = x.shape[views.axis_of(axis, x.rank)]
    sizes: list[Size]
    if call.integer("num_outputs", count) != count:
        raise Unsupported("num_outputs is not the number of its outputs")
    if call.has(1) or call.states("split"):
        sizes = _extents(call, 1, "its sizes") if call.has(1) else [*call.integers("split")]
    elif (part := quotient(extent, count)) is not None:
        sizes = [part] * count
    else:
        (whole,) = fixed([extent], "an axis that it splits unevenly")
        most = -(-whole // count)
        sizes = [max(0, min(most, whole - index * most)) for index in range(count)]
    return split_whole(x, axis, sizes)


def split_whole(x: Value, axis: int, sizes: list[Size]) -> list[Value]:
    rest = x.shape[views.axis_of(axis, x.rank)]
    for size in sizes:
        rest = minus(rest, size)
    if fixed([rest], "the axis that it splits") != [0]:
        raise Unsupported(f"its sizes leave {format_size(rest)} of the axis")
    return views.split(x, axis, sizes)


@translates("Pad")
def _pad(call: Call) -> Value:
    x, counts = call[0], call.listed(1, "pads") or []
    axes, pairs = call.listed(3, "axes") or range(x.rank), [(0, 0)] * x.rank
    for axis, *pair in zip(axes, counts[: len(axes)], counts[len(axes) :], strict=True):
        pairs[views.axis_of(axis, x.rank)] = pair[0], pair[1]
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    if any(
        call.graph.dims.at_most(n, -min(a, 0) - min(b, 0)) for n, (a, b) in zip(x.shape, pairs, strict=True)
    ):
        raise Unsupported("it cuts off a whole axis")
    x = images.pad(x, [(min(before, 0), min(after, 0)) for before, after in pairs])  # cuts come first
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if not call.has(2) or call[2].is_constant or mode != "constant":
        call.ignore(2)
        values = call.numbers(2, "its value") if call.has(2) and mode == "constant" else []
        return images.pad(x, pairs, mode, values[0] if values else call.number("value", 0.0))
    inside = images.pad(call.graph.full(x.shape, 1, DType.I32), pairs)
    return maths.where(inside, images.pad(x, pairs), views.reshape(call[2], []))


@translates("CenterCropPad")
def _center_crop_pad(call: Call) -> Value:
    x, pairs = call[0], [(0, 0)] * call[0].rank
    sizes = fixed(call.sizes(1, "its shape"), "its shape")
    for axis, size in zip(call.integers("axes", range(x.rank)), sizes, strict=True):
        change = size - fixed([x.shape[axis]], "an axis that it changes")[0]
        before = int(change / 2)
        pairs[axis] = before, change - before
    return images.pad(x, pairs)


@translates("DepthToSpace")
def _depth_to_space(call: Call) -> Value:
    (batch, channels, height, width), block = call[0].shape, call.integer("blocksize")
    kept = combine("//", channels, block * block)
    if call.choice("mode", "DCR", "CRD") == "DCR":
        split, order = [block, block, kept], [0, 3, 4, 1, 5, 2]
    else:
        split, order = [kept, block, block], [0, 1, 4, 2, 5, 3]
    moved = views.permute(views.reshape(call[0], [batch, *split, height, width]), order)
    return views.reshape(moved, [batch, kept, times(height, block), times(width, block)])


@translates("SpaceToDepth")
def _space_to_depth(call: Call) -> Value:
    (batch, channels, *image), block = call[0].shape, call.integer("blocksize")
    height, width = (size // block for size in fixed(image, "an image's size"))
    order = [0, 3, 5, 1, 2, 4] if call.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    moved = views.permute(views.reshape(call[0], [batch, channels, height, block, width, block]), order)
    return views.reshape(moved, [batch, times(channels, block * block), height, width])
