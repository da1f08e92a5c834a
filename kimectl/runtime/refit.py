"""A plan's weights on their way between the caller's tensors and the engine."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.parameters import BY_NAME, expect
from kimectl.base.tensors import Weight
from kimectl.checkpoints.fitting import check_census, check_tensor
from kimectl.checkpoints.loading import host_values, matched_values
from kimectl.checkpoints.match import Match
from kimectl.checkpoints.opening import Checkpoint
from kimectl.plan.model import Fold, Slot
from kimectl.runtime.arrays import CUPY, TORCH, Arrays, View, device_of, device_view, host_array, library_of
from kimectl.runtime.call import check_device
from kimectl.runtime.core.census import Scan, count_magnitudes
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.engine import WeightReader
from kimectl.runtime.core.launch import ModuleTable
from kimectl.runtime.core.weights import DeviceValues, HostBytes, HostValues, Packer, Sources
from kimectl.runtime.streams import ambient_stream, stream_handle
from kimectl.tensorio.casts import bands
from kimectl.tensorio.mapped import LazyTensor
from kimectl.tensorio.values import Values, row_chunks


class _HostCopies(Mapping[str, LazyTensor]):
    """A dict's tensors. Only those that are looked at leave their device."""

    def __init__(self, tensors: Arrays) -> None:
        self._tensors = tensors
        self._copies: dict[str, LazyTensor] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __getitem__(self, key: str) -> LazyTensor:
        if key not in self._copies:
            tensor = self._tensors[key]
            if device_of(tensor) is not None:
                library = library_of(tensor)
                tensor = tensor.cpu() if library is TORCH else tensor.get() if library is CUPY else tensor
            self._copies[key] = LazyTensor.of(host_array(tensor, repr(key)))
        return self._copies[key]


def dict_checkpoint(tensors: Arrays) -> Checkpoint:
    expect(BY_NAME, weights=tensors)
    return Checkpoint(_HostCopies(tensors))


def match_dict(weights: Sequence[Weight], tensors: Arrays, prefix: str = "") -> Match:
    return Match(weights, dict_checkpoint(tensors), prefix)


def sort_given(
    match: Match, tensors: Arrays, skipped: Container[Weight] = ()
) -> tuple[dict[Weight, Values], dict[Weight, Any]]:
    """The checked values of the weights that come in several tensors, and the others' unchecked tensors."""
    given, several = {}, []
    for weight, (part, *_) in match.parts.items():
        if weight in skipped:
            continue
        if part.weight is weight and part.keys == [part.key]:
            given[weight] = tensors[part.key]
        else:
            several.append(weight)
    return matched_values(match, several), given


def values_on_host(weight: Weight, value: Any) -> Values:
    raw = isinstance(value, bytes | bytearray | memoryview)
    return host_values(weight, value if raw else host_array(value, f"the weight '{weight.name}'"))


def device_values(weight: Weight, view: View) -> DeviceValues:
    check_tensor(weight, view.shape, view.dtype)
    assert isinstance(view.dtype, DType)
    if math.prod(view.shape) == 1 < math.prod(weight.shape):  # one scale for a whole tensor
        return DeviceValues(view.address, view.dtype, 0, 0)
    if len(view.shape) > 2 or view.shape != weight.stored_shape:
        if not view.is_dense:
            raise InputError(f"the weight '{weight.name}' is not contiguous; pass a contiguous copy")
        return DeviceValues(view.address, view.dtype, weight.columns)
    strides = (1, 1, *(view.strides or view.dense_strides))[-2:]
    down, across = strides[::-1] if weight.transpose else strides
    return DeviceValues(view.address, view.dtype, down, across)


@dataclass(frozen=True)
class Refit:
    """A refit whose tensors passed every check that the host can make."""

    sources: Mapping[Weight, Values | DeviceValues]
    stream: int
    home: int  # the stream in which the tensors' library works
    waits: bool  # or some tensor's library could reuse its memory too soon
    views: list[View]  # these keep the memory alive


def checked_refit(
    values: Mapping[Weight, Values], given: Mapping[Weight, Any], ordinal: int, stream: Any
) -> Refit:
    """`values` are checked already, and `given` holds the caller's tensors."""
    on_device = {weight: value for weight, value in given.items() if device_of(value) is not None}
    library = library_of(next(iter(on_device.values()), None))
    home = library.stream(ordinal) if library.knows_streams else ambient_stream(ordinal)
    handle = home if stream is None else stream_handle(stream)
    sources: dict[Weight, Values | DeviceValues] = dict(values)
    views: list[View] = []
    for weight, value in given.items():
        if weight in on_device:
            label = f"the weight '{weight.name}'"
            check_device(label, value, ordinal)
            views.append(device_view(value, library, handle, label))
            sources[weight] = device_values(weight, views[-1])
        else:
            sources[weight] = values_on_host(weight, value)
    return Refit(
        sources,
        stream=handle,
        home=home if library.knows_streams else handle,
        waits=not library.orders(on_device.values()),
        views=views,
    )


def check_on_device(sources: Mapping[Weight, Values | DeviceValues], context: Context, stream: int) -> None:
    """Applies the host's rules for values to those that are on the device. It waits for them, once."""
    casts, scans = {}, []
    for weight, values in sources.items():
        if isinstance(values, DeviceValues) and values.dtype.is_float:
            casts[weight] = bands(values.dtype, weight.dtype)
            axes = (weight.rows, values.row_stride), (weight.columns, values.column_stride)
            scans.append(Scan(values.address, values.dtype, axes, casts[weight].bounds))
    if scans:
        for (weight, cast), found in zip(
            casts.items(), count_magnitudes(context, scans, stream), strict=True
        ):
            check_census(weight, cast.source, cast.census(found))


def as_sources(values: Mapping[Weight, Values | DeviceValues]) -> Sources:
    """The same values for the core, which reads those on the host as bytes."""

    def on_host(weight: Weight, each: Values) -> HostValues:
        return HostValues(list(row_chunks(weight)), lambda start, stop: _bytes_of(each.rows(start, stop)))

    return {
        weight: each if isinstance(each, DeviceValues) else on_host(weight, each)
        for weight, each in values.items()
    }


def _bytes_of(rows: Array) -> HostBytes:
    return HostBytes(rows.ctypes.data, rows.nbytes, owner=rows)


class ValuePacker:
    """Writes weights' values with no engine, at addresses that the caller has chosen.

    It must outlive the launches that read them, since it owns the tables of lossless weights.
    """

    def __init__(self, code: ModuleTable, slots: Iterable[Slot], folds: Iterable[Fold] = ()) -> None:
        self._packer = Packer(code, slots, folds)

    def write(
        self, values: Mapping[Weight, Values | DeviceValues], addresses: Mapping[str, int], stream: Any
    ) -> None:
        self._packer.load(as_sources(values), addresses, stream)


@dataclass(frozen=True)
class ReadBack:
    """A weight's values, read from the device. `error` is its quantisation's, where that is known."""

    read: WeightReader
    weight: Weight
    error: float | None

    def rows(self, start: int, stop: int) -> Array:
        held = self.weight.held
        rows = np.empty((stop - start, held.columns), held.dtype.numpy)
        self.read(self.weight, start, stop, _bytes_of(rows))
        return rows
