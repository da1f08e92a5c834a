"""Ops on channels-first images, [N, C, *spatial].

Each is the spec's channels-last op between two permutations, which the layout pass cancels. Options for the
spatial axes are lists, with one entry for each axis or one for all.
"""

from collections.abc import Sequence
from typing import Any

from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import plus
from kimectl.importers.traced.graph import Unsupported, Value


def channels_last(x: Value) -> Value:
    return views.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return views.move_axis(x, -1, 1)


def on_channels(op: str, x: Value, *others: Value, **options: Any) -> Value:
    """`maths.call` of any channels-last function, such as `interpolate` or `group_norm`."""
    return channels_first(maths.call(op, channels_last(x), *others, **options))


def per_channel(vector: Value, rank: int) -> Value:
    """[C] as it broadcasts over an image of `rank` axes."""
    return views.reshape(vector, [-1, *[1] * (rank - 2)])


def _option(values: Sequence[int], default: int | None) -> int | list[int] | None:
    if len(set(values)) > 1:
        return [int(each) for each in values]
    return None if not values or values[0] == default else int(values[0])


def _spatial(x: Value) -> int:
    if not 3 <= x.rank <= 5:
        raise Unsupported(f"an image has 1 to 3 spatial axes, not {x.rank - 2}")
    return x.rank - 2


def _require_floats(x: Value) -> None:
    if not x.dtype.is_float:
        raise Unsupported(f"a spec has it for floats, not for {x.dtype}")


def _with_bias(image: Value, bias: Value | None) -> Value:
    return channels_first(image if bias is None else maths.elementwise("add", image, bias, dtype=image.dtype))


def pad(x: Value, pairs: Sequence[Sequence[int]], mode: str = "constant", value: float = 0.0) -> Value:
    """In any layout: `pairs` has the elements before and after each axis, and a negative count cuts.

    `mode` is constant, reflect, edge or wrap.
    """
    for axis, (before, after) in enumerate(pairs):
        if min(before, after) < 0:
            if mode != "constant" and max(before, after) > 0:
                raise Unsupported(f"{mode} padding cannot cut one end of an axis and extend the other")
            x = views.narrow(x, axis, max(-before, 0), plus(x.shape[axis], min(before, 0) + min(after, 0)))
    added = [[max(int(count), 0) for count in pair] for pair in pairs]
    if not any(map(any, added)):
        return x
    is_constant = mode == "constant"
    filling = (float(value) if x.dtype.is_float else int(value)) if is_constant and value else None
    return maths.call("pad", x, widths=added, mode=None if is_constant else mode, value=filling)


def convolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    groups: int = 1,
    padding_after: Sequence[int] | None = None,
) -> Value:
    """w is [K, C / groups, *taps]. `padding_after` is that at the far ends, where it differs."""
    if padding_after is not None and list(padding_after) != list(padding):
        x, padding = pad(x, [(0, 0), (0, 0), *zip(padding, padding_after, strict=True)]), ()
    image = maths.call(
        f"conv{_spatial(x)}d",
        channels_last(x),
        maths.cast(w, x.dtype),
        stride=_option(stride, 1),
        padding=_option(padding, 0),
        dilation=_option(dilation, 1),
        groups=_option([groups], 1),
    )
    return _with_bias(image, bias)


def transposed_convolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    groups: int = 1,
) -> Value:
    """w is [C, K / groups, *taps]."""
    image = maths.call(
        f"conv_transpose{_spatial(x)}d",
        channels_last(x),
        maths.cast(w, x.dtype),
        stride=_option(stride, 1),
        padding=_option(padding, 0),
        output_padding=_option(output_padding, 0),
        groups=_option([groups], 1),
        dilation=_option(dilation, 1),
    )
    return _with_bias(image, bias)


def pool(
    kind: str,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """`kind` is max or avg. With no `stride`, it is the kernel's size."""
    if kind == "avg":
        _require_floats(x)
    is_plain = not any(padding) and set(dilation) <= {1}
    if is_plain and tuple(kernel) == x.shape[2:]:
        return maths.reduce("mean" if kind == "avg" else "amax", x, range(2, x.rank), keepdims=True)
    return on_channels(
        f"{kind}_pool{_spatial(x)}d",
        x,
        kernel=_option(kernel, None),
        stride=_option(stride, None),
        padding=_option(padding, 0),
        dilation=_option(dilation, 1),
        ceil_mode=True if ceil_mode else None,
        count_include_pad=False if kind == "avg" and not count_include_pad and any(padding) else None,
    )


def adaptive_average(x: Value, size: Sequence[int]) -> Value:
    if tuple(size) == x.shape[2:]:
        return x
    if set(size) == {1}:
        return maths.reduce("mean", x, range(2, x.rank), keepdims=True)
    return on_channels(f"adaptive_avg_pool{_spatial(x)}d", x, size=[int(each) for each in size])


def interpolate(
    x: Value,
    size: Sequence[int],
    mode: str,
    align_corners: bool = False,
    scale: Sequence[float] | None = None,
) -> Value:
    """As PyTorch's. `mode` is nearest, nearest_exact, linear or cubic, and `scale` its scale factors."""
    if not mode.startswith("nearest"):
        _require_floats(x)
    given = zip(scale or (), size, x.shape[2:], strict=False)
    if all(isinstance(old, int) and factor * old == new for factor, new, old in given):
        scale = None
    if tuple(size) == x.shape[2:] and not scale:
        return x
    return on_channels(
        "interpolate",
        x,
        size=[int(each) for each in size],
        mode=mode,
        align_corners=True if align_corners else None,
        scale=[float(each) for each in scale] if scale else None,
    )


def batch_norm(
    x: Value, mean: Value, var: Value, gamma: Value | None, beta: Value | None, eps: float
) -> Value:
    """With stored statistics. x may be [N, C]."""
    gamma = x.graph.full(mean.shape, 1.0, mean.dtype) if gamma is None else gamma
    beta = x.graph.full(mean.shape, 0.0, mean.dtype) if beta is None else beta
    return on_channels("batch_norm", x, mean, var, gamma, beta, eps=float(eps))


def group_norm(x: Value, groups: int, gamma: Value | None, beta: Value | None, eps: float) -> Value:
    """An instance norm has as many groups as channels."""
    image = x if x.rank > 2 else views.unsqueeze(x, 2)
    normed = on_channels("group_norm", image, groups=int(groups), gamma=gamma, beta=beta, eps=float(eps))
    return views.reshape(normed, x.shape)
