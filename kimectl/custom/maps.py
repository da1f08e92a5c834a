"""Tensor maps: the descriptors through which TMA copies tiles."""

from dataclasses import dataclass, field
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape, round_up
from kimectl.nvrtc.launch_config import Sides, counts
from kimectl.plan.maps import MAP_ALIGNMENT, check_box
from kimectl.runtime.arrays import View, device_of, device_view, library_of
from kimectl.runtime.core.binding import MapLayout


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An argument for a `const __grid_constant__ CUtensorMap` parameter. It keeps its tensor alive."""

    tensor: Any = field(repr=False)
    layout: MapLayout


def tensor_map(tensor: Any, box: Sides, swizzle: int = 0) -> TensorMap:
    """A tiled map over a device tensor. `box` is the tile of one copy, in the order of the tensor's axes.

    `swizzle` is 0, 32, 64 or 128 bytes. Elements outside the tensor are read as zeros and are not written.
    """
    if device_of(tensor) is None:
        raise InputError(f"a tensor map needs a tensor on a GPU, and this {type(tensor).__name__} is not")
    view = device_view(tensor, library_of(tensor), 0, "a tensor map's tensor")
    size = view.dtype.bytes if isinstance(view.dtype, DType) else tensor.dtype.itemsize
    return TensorMap(tensor, map_layout(view, size, counts("box", box), swizzle))


def map_layout(view: View, element_bytes: int, box: tuple[int, ...], swizzle: int) -> MapLayout:
    """Checks TMA's limits."""
    shape, strides = view.shape, view.strides or view.dense_strides
    subject = f"a tensor map over {view.dtype} {format_shape(shape)}"
    check_box(subject, len(shape), element_bytes, box, swizzle)
    pitches = [element_bytes]  # innermost first, as TMA has them
    for axis in reversed(range(len(shape) - 1)):
        # An axis of one element is never stepped along, so libraries give it any stride.
        dense = round_up(pitches[-1] * shape[axis + 1], MAP_ALIGNMENT)
        pitches.append(dense if shape[axis] == 1 else strides[axis] * element_bytes)
    faults = (
        (not all(1 <= extent <= 2**32 for extent in shape), "that shape; an axis holds 1 to 2^32 elements"),
        (shape[-1] > 1 and strides[-1] != 1, f"a last stride of {strides[-1]}; that axis must be contiguous"),
        (
            view.address % MAP_ALIGNMENT,
            f"the address {view.address:#x}; it must be a multiple of {MAP_ALIGNMENT}",
        ),
        (
            any(pitch % MAP_ALIGNMENT or not 0 <= pitch < 2**40 for pitch in pitches[1:]),
            f"strides of {format_shape(pitches[:0:-1])} bytes; each is a multiple of 16, from 0 to 2^40",
        ),
    )
    for broken, cause in faults:
        if broken:
            raise InputError(f"{subject} cannot have {cause}")
    return MapLayout(element_bytes, shape[::-1], tuple(pitches[1:]), box[::-1], int(swizzle))
