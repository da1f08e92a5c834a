"""A built plan on its device. With the option `freeze` it holds a copy of the parameters."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kimectl.backend.building import Built
from kimectl.base.errors import InputError
from kimectl.runtime.loaded import LoadedPlan
from kimectl.runtime.loading import load


def can_freeze(value: Any) -> bool:
    """Buffers are left out, since a batch norm updates its statistics without counting a new version."""
    is_parameter = isinstance(value, torch.nn.Parameter) and value.is_floating_point()
    return is_parameter and value.dim() > 0 and value.numel() > 0 and not value.is_inference()


@dataclass
class _Copy:
    plan: LoadedPlan
    owner: object  # a weak reference, whose callback drops this copy
    stamps: Sequence[tuple[int, int]] = ()
    storages: Sequence[Any] = ()  # kept, so that no new tensor can come to lie at a stamped address


class Loaded:
    """Modules of one class share a graph, so each has a copy of its own, found by its first parameter."""

    def __init__(self, built: Built, device: Any) -> None:
        self._built, self._device = built, device
        self._places = list(built.weights.values())
        self._shared = None if built.weights else load(built.plan, device)
        self._copies: dict[int, _Copy] = {}
        self._lock = threading.Lock()

    def current(self, arguments: Sequence[Any]) -> LoadedPlan:
        if self._shared:
            return self._shared
        tensors = [arguments[place] for place in self._places]
        stamps = [(each.data_ptr(), each._version) for each in tensors]
        if (copy := self._copies.get(id(tensors[0]))) and copy.stamps == stamps:
            return copy.plan
        if is_capturing(self._device):
            raise InputError("it needs a refit, which a CUDA graph cannot capture; call it once beforehand")
        with self._lock:
            copy = self._copies.get(id(tensors[0])) or self._new_copy(tensors[0])
            copy.stamps = ()
            given = {
                name: arguments[place].detach().contiguous() for name, place in self._built.weights.items()
            }
            copy.plan.refit(given, partial=True, check=False)
            copy.stamps, copy.storages = stamps, [each.untyped_storage() for each in tensors]
            return copy.plan

    def _new_copy(self, first: Any) -> _Copy:
        key, holder = id(first), weakref.ref(self)

        def drop(_: object) -> None:
            if loaded := holder():
                loaded._copies.pop(key, None)

        self._copies[key] = _Copy(load(self._built.plan, self._device), weakref.ref(first, drop))
        return self._copies[key]


def is_capturing(device: Any) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())
