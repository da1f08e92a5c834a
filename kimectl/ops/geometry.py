"""Shape rules of the ops that read a window. Each takes operands, then whole-number options by name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, ceil_div, format_shape
from kimectl.ops.node import Node, Window
from kimectl.ops.shapes import describe

# An option as it is written: one number for all axes, or one for each.
Option = int | tuple[int, ...]
Extents = tuple[int, ...]
# Kernels hold a coordinate of a padded image in an int32.
_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Geometry:
    """What a rule adds to a node."""

    shape: Shape
    window: Window | None = None
    axes: tuple[int, ...] = ()


def convolution(rank: int, x: Node, w: Node, **options: Option) -> Geometry:
    batch, extents, channels = _image("x", x, rank)
    filters, depth, window = _filter(w, _window(rank, **options))
    if channels != depth * window.groups:
        hint = "; images are channels-last, unless an input has `layout: nchw`"
        raise InputError(
            f"{describe(x)} has {channels} channels, but {describe(w)} with groups={window.groups} takes"
            f" {depth * window.groups}{hint if extents[0] == depth * window.groups else ''}"
        )
    return Geometry((batch, *_output(extents, window), filters), window)


def named_padding(word: str, op: str, w: Node, options: Mapping[str, Option]) -> Option:
    """PyTorch's `valid` or `same`, given the op's other options."""
    if word == "valid":
        return 0
    if not (rank := {"conv1d": 1, "conv2d": 2, "conv3d": 3}.get(op)):
        raise InputError("padding=same is for forward convolutions; give the numbers")
    _, _, window = _filter(w, _window(rank, **options))
    spans = _spans(window)
    if max(window.stride) > 1 or any(span % 2 == 0 for span in spans):
        raise InputError(
            "padding=same needs stride 1 and a window of odd size, since both sides are padded alike, but"
            f" the stride is {format_shape(window.stride)} and the window spans {format_shape(spans)}"
        )
    return tuple(span // 2 for span in spans)


def data_gradient(rank: int, dy: Node, w: Node, size: Option | None = None, **options: Option) -> Geometry:
    batch, outputs, channels = _image("dy", dy, rank)
    filters, depth, window = _filter(w, _window(rank, **options))
    if channels != filters:
        raise InputError(f"{describe(dy)} has {channels} channels, but {describe(w)} has {filters} filters")
    smallest = tuple(
        max(1, (count - 1) * stride + span - 2 * padding)
        for count, stride, span, padding in zip(
            outputs, window.stride, _spans(window), window.padding, strict=True
        )
    )
    extents = smallest if size is None else _per_axis("size", size, rank, 1)
    _check_fits(dy, extents, window)
    if depth * window.groups > _LARGEST:
        raise InputError(f"the result has {depth * window.groups} channels, past the limit of {_LARGEST}")
    return Geometry((batch, *extents, depth * window.groups), window)


def weight_gradient(rank: int, x: Node, dy: Node, size: Option | None = None, **options: Option) -> Geometry:
    batch, extents, channels = _image("x", x, rank)
    other_batch, outputs, filters = _image("dy", dy, rank)
    if batch != other_batch:
        raise InputError(f"the batches of {describe(x)} and {describe(dy)} differ")
    window = _window(rank, **options)
    _check_divides(window, channels, f"channels of {describe(x)}")
    _check_divides(window, filters, f"channels of {describe(dy)}")
    taps = _only_taps(extents, outputs, window) if size is None else _per_axis("size", size, rank, 1)
    window = replace(window, taps=taps)
    _check_fits(dy, extents, window)
    return Geometry((filters, channels // window.groups, *taps), window)


def pooling(x: Node, kernel: Option, stride: Option | None = None, padding: Option = 0) -> Geometry:
    batch, extents, channels = _image("x", x, 2)
    taps = _per_axis("kernel", kernel, 2, 1)
    window = replace(_window(2, taps if stride is None else stride, padding), taps=taps)
    if any(2 * pad > count for pad, count in zip(window.padding, taps, strict=True)):
        raise InputError(
            f"padding {format_shape(window.padding)} is more than half of the kernel {format_shape(taps)}"
        )
    return Geometry((batch, *_output(extents, window), channels), window)


def mean(x: Node, axis: Option = -1) -> Geometry:
    rank, given = len(x.shape), (axis,) if isinstance(axis, int) else axis
    for each in given:
        if not -rank <= each < rank:
            raise InputError(f"{describe(x)} has no axis {each}")
        if isinstance(x.shape[each], str):
            raise InputError(f"axis {each} of {describe(x)} is bucketed, but a mean needs a fixed size")
    axes = tuple(sorted(each % rank for each in given))
    if not axes or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise InputError(f"axis {format_shape(given)} must list neighbouring axes, each once")
    return Geometry((*x.shape[: axes[0]], *x.shape[axes[-1] + 1 :]), axes=axes)


def transpose(x: Node) -> Geometry:
    if len(x.shape) < 2:
        raise InputError(f".T swaps the last two axes, but it is given {describe(x)}")
    return Geometry((*x.shape[:-2], x.shape[-1], x.shape[-2]))


def channels_last(x: Node) -> Geometry:
    return Geometry((x.shape[0], *x.shape[2:], x.shape[1]))


def _per_axis(name: str, option: Option, rank: int, least: int) -> Extents:
    values = (option,) * rank if isinstance(option, int) else option
    if len(values) != rank:
        raise InputError(f"{name} {format_shape(values)} must be one number, or a list of {rank}")
    for value in values:
        if not least <= value <= _LARGEST:
            raise InputError(f"{name} {value} is outside the range {least} to {_LARGEST}")
    return values


def _window(
    rank: int, stride: Option = 1, padding: Option = 0, dilation: Option = 1, groups: Option = 1
) -> Window:
    """With one tap on each axis."""
    if not isinstance(groups, int):
        raise InputError(f"groups must be one number, but it is {format_shape(groups)}")
    return Window(
        taps=(1,) * rank,
        stride=_per_axis("stride", stride, rank, 1),
        padding=_per_axis("padding", padding, rank, 0),
        dilation=_per_axis("dilation", dilation, rank, 1),
        groups=_per_axis("groups", groups, 1, 1)[0],
    )


def _image(role: str, node: Node, rank: int) -> tuple[int | str, Extents, int]:
    """Its batch, spatial extents and channels."""
    fixed = tuple(extent for extent in node.shape[1:] if isinstance(extent, int))
    if len(node.shape) != rank + 2 or len(fixed) != rank + 1:
        form = format_shape(("N", *"DHW"[-rank:], "C"))
        raise InputError(f"{role} must be {form}, with only N bucketed, but it is {describe(node)}")
    return node.shape[0], fixed[:-1], fixed[-1]


def _filter(w: Node, window: Window) -> tuple[int, int, Window]:
    """Its filters, the channels of one group, and `window` with its taps."""
    rank, fixed = len(window.taps), tuple(extent for extent in w.shape if isinstance(extent, int))
    if not len(w.shape) == len(fixed) == rank + 2:
        form = format_shape(("K", "C / groups", *"TRS"[-rank:]))
        raise InputError(f"w must be {form}, all fixed, but it is {describe(w)}")
    _check_divides(window, fixed[0], f"filters of {describe(w)}")
    return fixed[0], fixed[1], replace(window, taps=fixed[2:])


def _check_divides(window: Window, count: int, what: str) -> None:
    if count % window.groups:
        raise InputError(f"groups={window.groups} does not divide the {count} {what}")


def _spans(window: Window) -> Extents:
    return tuple(step * (count - 1) + 1 for count, step in zip(window.taps, window.dilation, strict=True))


def _padded(extents: Extents, window: Window) -> Extents:
    return tuple(extent + 2 * padding for extent, padding in zip(extents, window.padding, strict=True))


def _output(extents: Extents, window: Window) -> Extents:
    padded, spans = _padded(extents, window), _spans(window)
    image = f"the image {format_shape(extents)} is {format_shape(padded)} with its padding"
    if max(padded) > _LARGEST:
        raise InputError(f"{image}, past the limit of {_LARGEST}")
    if any(span > room for span, room in zip(spans, padded, strict=True)):
        raise InputError(f"the output is empty: the window spans {format_shape(spans)}, but {image}")
    return tuple(
        (room - span) // stride + 1 for room, span, stride in zip(padded, spans, window.stride, strict=True)
    )


def _check_fits(dy: Node, extents: Extents, window: Window) -> None:
    if (outputs := _output(extents, window)) != dy.shape[1:-1]:
        raise InputError(
            f"{describe(dy)} does not fit: an image of {format_shape(extents)} and a filter of"
            f" {format_shape(window.taps)}, with {_settings(window)}, give {format_shape(outputs)}"
        )


def _only_taps(extents: Extents, outputs: Extents, window: Window) -> Extents:
    axes = list(zip(_padded(extents, window), outputs, window.stride, window.dilation, strict=True))
    least = tuple(max(0, ceil_div(room - count * stride, step)) + 1 for room, count, stride, step in axes)
    most = tuple((room - 1 - (count - 1) * stride) // step + 1 for room, count, stride, step in axes)
    mapping = f"an image of {format_shape(extents)} to {format_shape(outputs)} with {_settings(window)}"
    if any(low > high for low, high in zip(least, most, strict=True)):
        raise InputError(f"dy does not fit: no filter takes {mapping}")
    if least != most:
        raise InputError(
            f"filters from {format_shape(least)} to {format_shape(most)} take {mapping}; choose with size="
        )
    return least


def _settings(window: Window) -> str:
    return (
        f"stride {format_shape(window.stride)}, padding {format_shape(window.padding)} and dilation"
        f" {format_shape(window.dilation)}"
    )
