"""The arithmetic of windows that slide over images: checking their options, and which pixels they reach."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, Size, ceil_div, combine, fixed, format_shape, round_up
from kimectl.ir.node import Node, Window
from kimectl.ir.operand import ALIGNMENT

# An option as it is written: one number for all axes, or one for each.
Option = int | tuple[int, ...]
Extents = tuple[int, ...]
Region = tuple[slice, ...]
# Kernels hold a coordinate of a padded image in an int32.
LARGEST = 2**31 - 1
PART_STEP = 64  # pixels


def per_axis(name: str, option: Option, rank: int, least: int) -> Extents:
    values = (option,) * rank if isinstance(option, int) else option
    if len(values) != rank:
        raise InputError(f"{name} {format_shape(values)} must be one number, or a list of {rank}")
    for value in values:
        if not least <= value <= LARGEST:
            raise InputError(f"{name} {value} is outside the range {least} to {LARGEST}")
    return values


def plain_window(
    rank: int, stride: Option = 1, padding: Option = 0, dilation: Option = 1, groups: Option = 1
) -> Window:
    """With one tap on each axis."""
    if not isinstance(groups, int):
        raise InputError(f"groups must be one number, but it is {format_shape(groups)}")
    return Window(
        taps=(1,) * rank,
        stride=per_axis("stride", stride, rank, 1),
        padding=per_axis("padding", padding, rank, 0),
        dilation=per_axis("dilation", dilation, rank, 1),
        groups=per_axis("groups", groups, 1, 1)[0],
    )


def read_image(role: str, node: Node, rank: int) -> tuple[Size, Extents, int]:
    """Its batch, spatial extents and channels."""
    known = tuple(extent for extent in node.shape[1:] if isinstance(extent, int))
    if len(node.shape) != rank + 2 or len(known) != rank + 1:
        form = format_shape(("N", *"DHW"[-rank:], "C"))
        raise InputError(f"{role} must be {form}, with only N bucketed, but it is {node.description}")
    return node.shape[0], known[:-1], known[-1]


def read_filter(w: Node, window: Window) -> tuple[int, int, Window]:
    """Its filters, the channels of one group, and `window` with its taps."""
    rank, fixed = len(window.taps), tuple(extent for extent in w.shape if isinstance(extent, int))
    if not len(w.shape) == len(fixed) == rank + 2:
        form = format_shape(("K", "C / groups", *"TRS"[-rank:]))
        raise InputError(f"w must be {form}, all fixed, but it is {w.description}")
    check_divides(window, fixed[0], f"filters of {w.description}")
    return fixed[0], fixed[1], replace(window, taps=fixed[2:])


def check_divides(window: Window, count: int, what: str) -> None:
    if count % window.groups:
        raise InputError(f"groups={window.groups} does not divide the {count} {what}")


def window_spans(window: Window) -> Extents:
    return tuple(step * (count - 1) + 1 for count, step in zip(window.taps, window.dilation, strict=True))


def _padded(extents: Extents, window: Window) -> Extents:
    return tuple(extent + 2 * padding for extent, padding in zip(extents, window.padding, strict=True))


def output_extents(extents: Extents, window: Window) -> Extents:
    padded, spans = _padded(extents, window), window_spans(window)
    image = f"the image {format_shape(extents)} is {format_shape(padded)} with its padding"
    if max(padded) > LARGEST:
        raise InputError(f"{image}, past the limit of {LARGEST}")
    if any(span > room for span, room in zip(spans, padded, strict=True)):
        raise InputError(f"the output is empty: the window spans {format_shape(spans)}, but {image}")
    return tuple(
        (room - span) // stride + 1 for room, span, stride in zip(padded, spans, window.stride, strict=True)
    )


def pooling_window(extents: Extents, options: Mapping[str, Option]) -> tuple[Window, Extents]:
    """And the output's extents. With `ceil_mode`, the last window may pass the padding."""
    kernel = per_axis("kernel", options["kernel"], len(extents), 1)
    sliding = options.get("stride", kernel), options.get("padding", 0), options.get("dilation", 1)
    window = replace(plain_window(len(extents), *sliding), taps=kernel)
    spans = window_spans(window)
    if any(2 * pad > span for pad, span in zip(window.padding, spans, strict=True)):
        raise InputError(
            f"padding {format_shape(window.padding)} is more than half of the kernel {format_shape(spans)}"
        )
    if options.get("ceil_mode"):
        axes = zip(extents, window.stride, window.padding, spans, strict=True)
        extents = tuple(
            extent + min(stride - 1, span - padding - 1) for extent, stride, padding, span in axes
        )
    return window, output_extents(extents, window)


def check_fits(dy: Node, extents: Extents, window: Window) -> None:
    if (outputs := output_extents(extents, window)) != dy.shape[1:-1]:
        raise InputError(
            f"{dy.description} does not fit: an image of {format_shape(extents)} and a filter of"
            f" {format_shape(window.taps)}, with {_settings(window)}, give {format_shape(outputs)}"
        )


def only_taps(extents: Extents, outputs: Extents, window: Window) -> Extents:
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


def taps(
    window: Window, source: Sequence[int], result: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    """Each tap that reaches the image, with the pixels that it reads there and the outputs that they feed."""
    axes = [
        _axis_taps(window, axis, *pair)
        for axis, pair in enumerate(zip(source[1:-1], result[1:-1], strict=True))
    ]
    for combination in itertools.product(*axes):
        tap, read, written = zip(*combination, strict=True)
        yield tap, (slice(None), *read), (slice(None), *written)


def _axis_taps(window: Window, axis: int, extent: int, outputs: int) -> Iterator[tuple[int, slice, slice]]:
    stride = window.stride[axis]
    for tap in range(window.taps[axis]):
        # Output o reads the pixel o * stride + offset.
        offset = tap * window.dilation[axis] - window.padding[axis]
        first, stop = max(0, ceil_div(-offset, stride)), min(outputs, ceil_div(extent - offset, stride))
        if first < stop:
            yield tap, slice(first * stride + offset, stop * stride + offset, stride), slice(first, stop)


def part_pixels(pixels: Size, parts: int) -> Size:
    """How many of dy's pixels each part of a weight gradient sums over, until none are left."""
    return combine("*", combine("cdiv", pixels, PART_STEP * parts), PART_STEP)


def filter_pitches(shape: Shape, blocks: Window | None, columns: int) -> tuple[Extents, int, int]:
    """How a filter lies in a row of `columns`, taps first, for an image copied by the windows `blocks`.

    It gives the taps of a block, and the columns from block to block along the last two axes.
    """
    channels, *counts = map(fixed, shape[1:])
    depths = blocks.taps if blocks else (1,) * len(counts)
    line_pitch = columns // math.prod(map(ceil_div, counts[:-1], depths))
    block_pitch = round_up(channels * math.prod(depths), ALIGNMENT) if blocks else line_pitch // counts[-1]
    return depths, block_pitch, line_pitch


def filter_places(shape: Shape, blocks: Window | None, columns: int) -> Array:
    """The column of each of a filter's [channels, *taps]."""
    depths, block_pitch, line_pitch = filter_pitches(shape, blocks, columns)
    channels, *counts = map(fixed, shape[1:])
    channel, *tap = np.indices((channels, *counts))
    *lines, last = (each // depth for each, depth in zip(tap, depths, strict=True))
    line = np.ravel_multi_index([0, *lines], [1, *map(ceil_div, counts[:-1], depths)])
    within = np.ravel_multi_index([each % depth for each, depth in zip(tap, depths, strict=True)], depths)
    return np.asarray(line * line_pitch + last * block_pitch + within * channels + channel)
