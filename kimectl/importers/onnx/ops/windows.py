"""Convolutions and poolings."""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import ceil_div
from kimectl.importers.onnx.call import MOST_FOLDED, Call, translates
from kimectl.importers.traced import images, maths, views
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.known import fixed

_MOST_TAPS = 32  # along one axis, where a pooling is written as a sum of slices


@dataclass(frozen=True)
class _Axis:
    extent: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def windows(self, rounds_up: bool) -> int:
        """None starts in the padding at the far end."""
        room = self.before + self.extent + self.after - self.span
        if not rounds_up:
            return room // self.stride + 1
        count = ceil_div(room, self.stride) + 1
        return count - ((count - 1) * self.stride >= self.before + self.extent)

    def shared(self, total: int, mode: str) -> "_Axis":
        """With `total` as its padding. An odd element goes to the far end for SAME_UPPER."""
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)


def _stated_axes(call: Call, taps: list[int]) -> tuple[list[_Axis], str]:
    count, mode = len(taps), call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    strides, dilations = (call.integers(name, [1] * count) for name in ("strides", "dilations"))
    pads = call.integers("pads", [0] * 2 * count)
    pads = pads if mode in ("NOTSET", "") else [0] * 2 * count
    if min([*taps, *strides, *dilations], default=0) < 1:
        raise Unsupported("its window, strides and dilations must be from 1 up")
    extents = fixed(call[0].shape[2:], "an image's size")
    rows = zip(extents, taps, strides, dilations, pads[:count], pads[count:], strict=True)
    return [_Axis(*row) for row in rows], mode


def _axes(call: Call, taps: list[int]) -> list[_Axis]:
    axes, mode = _stated_axes(call, taps)
    if not mode.startswith("SAME"):
        return axes
    needed = (
        (ceil_div(each.extent, each.stride) - 1) * each.stride + each.span - each.extent for each in axes
    )
    return [each.shared(max(total, 0), mode) for each, total in zip(axes, needed, strict=True)]


def _filter_taps(call: Call) -> list[int]:
    taps = fixed(call[1].shape[2:], "a filter's size")
    if call.integers("kernel_shape", taps) != taps:
        raise Unsupported("kernel_shape is not its filter's")
    return taps


@translates("Conv")
def _convolution(call: Call) -> Value:
    axes = _axes(call, _filter_taps(call))
    if any(min(each.before, each.after) < 0 for each in axes):
        raise Unsupported("its padding is negative")
    # Padding that no window reaches may as well equal that at the other end.
    even = [replace(each, after=each.before) for each in axes]
    axes = [
        new if new.windows(False) == old.windows(False) else old for old, new in zip(axes, even, strict=True)
    ]
    return images.convolution(
        call[0],
        call[1],
        call.optional(2),
        stride=[each.stride for each in axes],
        padding=[each.before for each in axes],
        dilation=[each.dilation for each in axes],
        groups=call.integer("group", 1),
        padding_after=[each.after for each in axes],
    )


@translates("ConvTranspose")
def _transposed_convolution(call: Call) -> Value:
    axes, mode = _stated_axes(call, _filter_taps(call))
    extras = call.integers("output_padding", [0] * len(axes))
    whole = [
        (each.extent - 1) * each.stride + each.span + extra for each, extra in zip(axes, extras, strict=True)
    ]
    if call.states("output_shape") or mode.startswith("SAME"):
        sizes = call.integers("output_shape", [each.extent * each.stride for each in axes])[-len(axes) :]
        # An output that is longer than the filter reaches is extended at its far end.
        axes = [
            each.shared(old - new, mode) if old >= new else replace(each, before=0, after=old - new)
            for each, old, new in zip(axes, whole, sizes, strict=True)
        ]
    # The spec's op cuts both ends alike, and gives some back at the far one. Other cuts follow it.
    cuts = [(each.before, each.after - extra) for each, extra in zip(axes, extras, strict=True)]
    is_even = [a >= 0 and 0 <= a - b < each.stride for (a, b), each in zip(cuts, axes, strict=True)]
    inner = [cut if even else (0, 0) for cut, even in zip(cuts, is_even, strict=True)]
    outer = [(0, 0) if even else (-a, -b) for (a, b), even in zip(cuts, is_even, strict=True)]
    bias = call.optional(2)
    y = images.transposed_convolution(
        call[0],
        call[1],
        bias if all(is_even) else None,
        stride=[each.stride for each in axes],
        padding=[a for a, _ in inner],
        output_padding=[a - b for a, b in inner],
        dilation=[each.dilation for each in axes],
        groups=call.integer("group", 1),
    )
    y = images.pad(y, [(0, 0), (0, 0), *outer])
    return y if bias is None or all(is_even) else y + images.per_channel(bias, y.rank)


def _pooling_axes(call: Call) -> tuple[list[_Axis], bool]:
    axes = _axes(call, call.integers("kernel_shape"))
    rounds_up = call.flag("ceil_mode") and call.text("auto_pad", "") in ("NOTSET", "")
    if any(min(each.before, each.after) < 0 or each.windows(rounds_up) < 1 for each in axes):
        raise Unsupported("its padding is negative, or its output is empty")
    return axes, rounds_up


def _is_plain(axes: list[_Axis]) -> bool:
    return all(each.before == each.after <= each.taps // 2 for each in axes)


def _pool(
    kind: str, x: Value, axes: list[_Axis], rounds_up: bool = False, counts_padding: bool = True
) -> Value:
    taps, strides, padding, dilations = zip(
        *((a.taps, a.stride, a.before, a.dilation) for a in axes), strict=True
    )
    return images.pool(kind, x, taps, strides, padding, dilations, rounds_up, counts_padding)


def _padded(x: Value, axes: list[_Axis], rounds_up: bool, value: float) -> tuple[Value, list[_Axis]]:
    """With just the elements that the windows cover, and so with no further need of padding."""
    lengths = [(each.windows(rounds_up) - 1) * each.stride + each.span for each in axes]
    pairs = [(a.before, length - a.before - a.extent) for a, length in zip(axes, lengths, strict=True)]
    bare = [replace(a, extent=length, before=0, after=0) for a, length in zip(axes, lengths, strict=True)]
    return images.pad(x, [(0, 0), (0, 0), *pairs], value=value), bare


@translates("MaxPool")
def _max_pool(call: Call) -> Value:
    call.ignore("storage_order")
    if call.wants(1):
        raise Unsupported("it gives the places of the maxima, which kimectl does not")
    x, (axes, rounds_up) = call[0], _pooling_axes(call)
    if _is_plain(axes):
        return _pool("max", x, axes, rounds_up)
    return _pool(
        "max", *_padded(x, axes, rounds_up, -math.inf if x.dtype.is_float else np.iinfo(x.dtype.numpy).min)
    )


def _window_means(x: Value, axes: list[_Axis], rounds_up: bool) -> Value:
    """Each window's sum over its number of taps, with zeros outside the image."""
    x, bare = _padded(x, axes, rounds_up, 0)
    if all(each.dilation == 1 for each in bare):
        return _pool("avg", x, bare)
    for axis, each in enumerate(bare, 2):
        if each.taps > _MOST_TAPS:
            raise Unsupported(f"a dilated window may have at most {_MOST_TAPS} taps along an axis")
        tap = partial(views.narrow, x, axis, count=each.windows(False), step=each.stride)
        x = reduce(
            Value.__add__, (tap(index * each.dilation) / float(each.taps) for index in range(each.taps))
        )
    return x


@translates("AveragePool")
def _average_pool(call: Call) -> Value:
    x, (axes, rounds_up), counts_padding = call[0], _pooling_axes(call), call.flag("count_include_pad")
    if _is_plain(axes) and all(each.dilation == 1 for each in axes):
        return _pool("avg", x, axes, rounds_up, counts_padding)
    y = _window_means(x, axes, rounds_up)
    for axis, each in enumerate(axes, 2):
        if each.windows(rounds_up) * each.taps > MOST_FOLDED:
            raise Unsupported(f"its windows along one axis pass the limit of {MOST_FOLDED:,} taps")
        starts = np.arange(each.windows(rounds_up))[:, None] * each.stride - each.before
        taps = starts + np.arange(each.taps) * each.dilation
        counted = taps < each.extent + each.after if counts_padding else (taps >= 0) & (taps < each.extent)
        if counts_padding and not counted.all() and any(other.dilation > 1 for other in axes):
            raise Unsupported("runtimes disagree on the count of a dilated window that passes the padding")
        factors = call.graph.constant(each.taps / np.maximum(counted.sum(1), 1), _factor_type(x))
        y = maths.elementwise(
            "mul", y, views.reshape(factors, [-1, *[1] * (x.rank - axis - 1)]), dtype=x.dtype
        )
    return y


def _factor_type(x: Value) -> DType:
    return DType.F64 if x.dtype is DType.F64 else DType.F32


@translates("LpPool", "GlobalLpPool")
def _lp_pool(call: Call) -> Value:
    x, power = call[0], float(call.integer("p", 2))
    powers = maths.elementwise("pow", maths.elementwise("abs", maths.cast(x, _factor_type(x))), power)
    if call.op == "LpPool":
        axes, rounds_up = _pooling_axes(call)
        sums = _window_means(powers, axes, rounds_up) * float(math.prod(each.taps for each in axes))
    else:
        sums = maths.reduce("sum", powers, range(2, x.rank), keepdims=True)
    return maths.cast(maths.elementwise("pow", sums, 1 / power), x.dtype)


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Value:
    kind = "mean" if call.op == "GlobalAveragePool" else "amax"
    return maths.reduce(kind, call[0], range(2, call[0].rank), keepdims=True)
