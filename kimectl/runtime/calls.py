"""Checking a call on device arrays, once, so that its repeats need not be."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.plan.model import Plan
from kimectl.runtime.arrays import ArrayLibrary, device_of
from kimectl.runtime.core.engine import BoundCall
from kimectl.runtime.request import check_placement, resolve_request
from kimectl.runtime.view import View


@dataclass(frozen=True)
class Call:
    """A call whose arrays passed every check."""

    work: BoundCall
    new: tuple[tuple[str, tuple[int, ...], DType], ...]  # the outputs to allocate
    empty: bool
    waits: bool  # some array's library cannot be ordered after the stream


def check_device(label: str, array: Any, ordinal: int) -> None:
    if (device := device_of(array)) != ordinal:
        place = "is not on a GPU" if device is None else f"is on cuda:{device}"
        raise InputError(
            f"{label} {place}, but the plan is on cuda:{ordinal}; "
            "move it to that device, or pass only NumPy arrays"
        )


def checked_call(
    plan: Plan,
    arrays: Mapping[str, Any],
    views: Mapping[str, View],
    out: Collection[str],
    library: ArrayLibrary,
) -> Call:
    """The arrays are on the plan's GPU, and those named in `out` are outputs."""
    request = resolve_request(plan, views)
    check_placement(views, out)
    addresses = tuple((name, view.address) for name, view in views.items())
    new = tuple(
        (each.name, request.shapes[each.name], each.dtype) for each in plan.outputs if each.name not in out
    )
    return Call(
        BoundCall(request.bucket, tuple(request.dims.items()), addresses),
        new,
        all(0 in shape for shape in request.shapes.values()),
        not library.orders(arrays.values()),
    )
