"""Checking a call's arrays against a plan and finding its sizes and bucket, once for all its repeats."""

import json
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError, suggest
from kimectl.base.sizes import Condition, Size, evaluate, format_dims, format_shape, resolve
from kimectl.base.tensors import Tensor
from kimectl.plan.model import Bucket, Plan
from kimectl.runtime.arrays import ArrayLibrary, View, device_of
from kimectl.runtime.core.routes import BoundCall, Routes
from kimectl.runtime.core.staging import Staging
from kimectl.runtime.placement import check_placement, place_views


@dataclass(frozen=True)
class Request:
    bucket: int
    dims: dict[str, int]
    shapes: dict[str, tuple[int, ...]]  # of the outputs, with the caller's leading axes


def check_names(plan: Plan, inputs: Collection[str], outputs: Collection[str]) -> None:
    for kind, given, declared in (("input", inputs, plan.inputs), ("output", outputs, plan.outputs)):
        names = [tensor.name for tensor in declared]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"{plan.name} has no {kind} '{unknown[0]}'{suggest(str(unknown[0]), names)}")
    if missing := [tensor for tensor in plan.inputs if tensor.name not in inputs]:
        wanted = ", ".join(f"'{each.name}' ({each.dtype} {format_shape(each.shape)})" for each in missing)
        raise InputError(f"{plan.name} is missing the input {wanted}")


def find_bucket(buckets: Sequence[Bucket], dims: Mapping[str, int]) -> int:
    for name, size in dims.items():
        if name not in buckets[-1].dims:
            raise InputError(f"the plan has no bucketed dim '{name}'{suggest(name, buckets[-1].dims)}")
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise InputError(f"{name} takes a whole number, not {reprlib.repr(size)}")
        if not 0 <= size <= buckets[-1].dims[name]:
            raise InputError(
                f"{name}={size} is outside the plan's buckets, whose largest is "
                f"{format_dims(buckets[-1].dims)}; split the call, or compile with a larger bucket"
            )
    return next(
        i for i, bucket in enumerate(buckets) if all(size <= bucket.dims[name] for name, size in dims.items())
    )


def check_conditions(name: str, conditions: Sequence[Condition], dims: Mapping[str, int]) -> None:
    for condition in conditions:
        if not evaluate(condition.holds, dims):
            raise InputError(f"{name} cannot run at {format_dims(dims)}: {condition.text}")


def resolve_request(plan: Plan, views: Mapping[str, View]) -> Request:
    """`views` holds every input, and the outputs that the caller gave."""
    dims: dict[str, int] = {}
    leading: dict[Size, tuple[int, ...]] = {}
    for tensor in plan.inputs:
        view = views[tensor.name]
        _check_dtype("input", tensor, view)
        shape, extra = view.shape, len(view.shape) - len(tensor.shape)
        if extra > 0 and tensor.shape and isinstance(tensor.shape[0], str):
            if (axes := leading.setdefault(tensor.shape[0], shape[: extra + 1])) != shape[: extra + 1]:
                raise InputError(
                    f"the input '{tensor.name}' has shape {format_shape(shape)}, but another one's leading "
                    f"axes are {format_shape(axes)}"
                )
            shape = (math.prod(shape[: extra + 1]), *shape[extra + 1 :])
        known = format_dims(dims) if dims else ""
        if len(shape) != len(tensor.shape) or any(
            size != (dims.setdefault(axis, size) if isinstance(axis, str) else axis)
            for size, axis in zip(shape, tensor.shape, strict=True)
        ):
            raise InputError(
                f"the input '{tensor.name}' has shape {format_shape(view.shape)}, but must be "
                f"{format_shape(tensor.shape)}{known and f' with {known}'}"
            )
    for tensor in plan.inputs:
        _check_merging(plan, tensor, views[tensor.name].shape)
    check_conditions(plan.name, plan.conditions, dims)
    shapes = {}
    for tensor in plan.outputs:
        flat = resolve(tensor.shape, dims)
        shapes[tensor.name] = shape = (*leading.get(tensor.shape[0], flat[:1]), *flat[1:]) if flat else ()
        if given := views.get(tensor.name):
            _check_dtype("output", tensor, given)
            if given.shape not in (shape, flat):
                raise InputError(
                    f"the output '{tensor.name}' has shape {format_shape(given.shape)}, "
                    f"but must be {format_shape(shape)}"
                )
    buckets = plan.programs[0].buckets
    return Request(find_bucket(buckets, dims), {name: dims[name] for name in buckets[0].dims}, shapes)


def _check_merging(plan: Plan, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Several sequences may run as one only where none can affect another."""
    sequences = math.prod(shape[: len(shape) - len(tensor.shape)])
    if sequences > 1 and (cause := _row_dependence(json.dumps(plan.spec), str(tensor.shape[0]))):
        raise InputError(
            f"the input '{tensor.name}' has shape {format_shape(shape)}, but must be "
            f"{format_shape(tensor.shape)}: several axes cannot stand for '{tensor.shape[0]}', "
            f"since {cause}; make a call for each sequence, or reshape it if they are one"
        )


def leading_axes(plan: Plan, views: Mapping[str, View]) -> dict[str, int] | None:
    """In a checked call, the dims that several axes stand for, with their number.

    None if that was allowed only because all but the last of them are 1.
    """
    counts = {each: len(views[each.name].shape) - len(each.shape) + 1 for each in plan.inputs}
    leading = {str(each.shape[0]): count for each, count in counts.items() if count > 1}
    if any(_row_dependence(json.dumps(plan.spec), dim) for dim in leading):
        return None
    return leading


@lru_cache(maxsize=64)
def _row_dependence(document: str, dim: str) -> str:
    # Only now, so that other calls need no part of the spec language.
    from kimectl.spec.check import check_spec
    from kimectl.spec.rows import row_dependence

    return row_dependence(check_spec(json.loads(document), "plan"), dim)


def _check_dtype(kind: str, tensor: Tensor, view: View) -> None:
    if view.dtype != tensor.dtype:
        raise InputError(f"the {kind} '{tensor.name}' is {view.dtype}, but must be {tensor.dtype}")


@dataclass(frozen=True)
class Call:
    """A call whose arrays passed every check."""

    work: BoundCall
    new: tuple[
        tuple[str, tuple[int, ...], DType, int], ...
    ]  # the outputs to allocate, with their words' places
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
    routes: Routes,
) -> Call:
    """The arrays are on the plan's GPU, and those named in `out` are outputs."""
    request = resolve_request(plan, views)
    check_placement(views, out)
    tensors, first = (*plan.inputs, *plan.outputs), len(request.dims)
    addresses = (views[each.name].address if each.name in views else 0 for each in tensors)
    in_place = partial(routes.reads_in_place, request.bucket)
    pitches, copies = place_views(plan.inputs, plan.outputs, views, first, in_place)
    new = tuple(
        (each.name, request.shapes[each.name], each.dtype, place)
        for place, each in enumerate(plan.outputs, first + len(plan.inputs))
        if each.name not in out
    )
    return Call(
        BoundCall(request.bucket, (*request.dims.values(), *addresses, *pitches), copies),
        new,
        empty=not plan.state and all(0 in shape for shape in request.shapes.values()),
        waits=not library.orders(arrays.values()),
    )


def send_inputs(inputs: Mapping[str, Array], staging: Staging) -> None:
    for name, array in inputs.items():
        np.copyto(_pinned(staging, name, array), array)
        staging.send(name, array.nbytes)


def receive_outputs(outputs: Mapping[str, Array], staging: Staging) -> None:
    staging.receive({name: array.nbytes for name, array in outputs.items()})
    for name, array in outputs.items():
        np.copyto(array, _pinned(staging, name, array))


def _pinned(staging: Staging, name: str, like: Array) -> Array:
    return np.ndarray(like.shape, like.dtype, staging.host.content, staging.offsets[name])
