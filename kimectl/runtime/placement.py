"""Where a call's device arrays lie: which may not lie so, and which need a pitch or a copy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import product
from kimectl.base.tensors import Tensor
from kimectl.plan.launch import ADDRESS_ALIGNMENT
from kimectl.runtime.arrays import View
from kimectl.runtime.core.strided import Copy, byte_axes

_MOST_SPAN = 1 << 40  # of a stride that TMA takes
_MOST_WORK = 100_000  # of deciding exactly whether two strided arrays share an element


def _axes(view: View) -> tuple[tuple[int, int], ...]:
    assert isinstance(view.dtype, DType)
    return byte_axes(view.shape, view.strides or view.dense_strides, view.dtype.bytes)


def _outline(view: View) -> Array:
    """An array with the view's addresses, which must never be read."""
    extents, strides = zip(*_axes(view), strict=True)
    interface = {"data": (view.address, True), "shape": extents, "strides": strides, "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlap(first: View, second: View) -> bool:
    if first.is_dense and second.is_dense:
        return -first.bytes < first.address - second.address < second.bytes
    try:
        return np.shares_memory(_outline(first), _outline(second), _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(view: View) -> bool:
    reach = 1
    for extent, stride in sorted(_axes(view), key=lambda axis: abs(axis[1])):
        if extent > 1 and abs(stride) < reach:
            return True
        reach += (extent - 1) * abs(stride)
    return False


def check_placement(views: Mapping[str, View], outputs: Collection[str]) -> None:
    """Each element of an output must be apart from all else that the call uses."""
    filled = {name: view for name, view in views.items() if view.bytes}
    for name in filled.keys() & outputs:
        written = filled[name]
        if not written.writable:
            raise InputError(f"the output '{name}' cannot be written to")
        if _overlaps_itself(written):
            raise InputError(
                f"the output '{name}' overlaps itself in memory (its strides are {written.strides})"
            )
        for other, view in filled.items():
            if other != name and _overlap(written, view):
                raise InputError(
                    f"the output '{name}' overlaps '{other}' in memory; a plan cannot work in place"
                )


def place_views(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    views: Mapping[str, View],
    first: int,
    reads_in_place: Callable[[int, int], bool],
) -> tuple[tuple[int, ...], tuple[Copy, ...]]:
    """A BoundCall's last words and its copies. The tensors' addresses start at the word `first`."""
    pitches, copies = [0, 0] * len(inputs), []
    for place, tensor in enumerate((*inputs, *outputs)):
        view = views.get(tensor.name)
        if not (view and view.bytes) or (view.is_dense and not view.address % ADDRESS_ALIGNMENT):
            continue
        axes, is_output = _axes(view), place >= len(inputs)
        if not is_output and _suits_tma(tensor, view.address, axes) and reads_in_place(place, axes[0][0]):
            pitches[2 * place : 2 * place + 2] = axes[0][0], axes[1][1]
        else:
            copies.append(Copy(first + place, axes, is_output))
    return tuple(pitches) if any(pitches) else (), tuple(copies)


def _suits_tma(tensor: Tensor, address: int, axes: Sequence[tuple[int, int]]) -> bool:
    """Whether it is aligned rows at one pitch, whose length is the same at every size."""
    if len(axes) != 2:
        return False
    (row, _), (rows, pitch) = axes
    lengths = [product((tensor.dtype.bytes, *tensor.shape[axis:])) for axis in range(1, len(tensor.shape))]
    is_aligned = not (address | pitch) % ADDRESS_ALIGNMENT
    return row in lengths and is_aligned and row < pitch and rows * pitch < _MOST_SPAN
