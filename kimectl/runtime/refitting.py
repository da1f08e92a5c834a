"""A plan's weights on their way between the caller's tensors and the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kimectl.base.dtypes import Array
from kimectl.base.tensors import Weight
from kimectl.plan.model import Values
from kimectl.runtime.arrays import device_of, device_view, library_of
from kimectl.runtime.calls import check_device
from kimectl.runtime.core.engine import Engine
from kimectl.runtime.core.weights import DeviceValues, device_values
from kimectl.runtime.loaded import values_on_host
from kimectl.runtime.streams import ambient_stream, stream_handle
from kimectl.runtime.view import View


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
        handle,
        home if library.knows_streams else handle,
        not library.orders(on_device.values()),
        views,
    )


@dataclass(frozen=True)
class ReadBack:
    """A weight's values, read from the device. `error` is its quantisation's, where that is known."""

    engine: Engine
    weight: Weight
    error: float | None

    def rows(self, start: int, stop: int) -> Array:
        with self.engine.context:
            return self.engine.read(self.weight, start, stop)
