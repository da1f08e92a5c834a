"""A plan on the CPU, where it runs its spec's reference and none of its kernels."""

import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import MachineError
from kimectl.base.files import StrPath
from kimectl.base.sizes import resolve
from kimectl.base.tensors import Weight
from kimectl.plan.model import Memory, Plan
from kimectl.runtime.arrays import TORCH, Arrays, host_array, library_of
from kimectl.runtime.call import find_bucket
from kimectl.runtime.loaded import LoadedPlan
from kimectl.runtime.refit import values_on_host
from kimectl.tensorio.values import Values, check_unchanged, in_memory, whole

Reference = Callable[[Mapping[str, Array]], Mapping[str, Array]]


class CpuPlan(LoadedPlan):
    def __init__(self, plan: Plan, reference: Reference, state_dims: Mapping[str, int]) -> None:
        super().__init__(plan, "cpu", state_dims)
        self._reference, self._lock = reference, threading.Lock()
        # Replaced whole by a refit, so that a call sees only old or only new weights.
        self._values = dict(plan.values)
        self._state = self._zeros()  # the reference updates these in place
        self._arrays: dict[str, Array] = {}  # a plan with state takes many small steps, so it keeps them

    def _zeros(self) -> dict[str, Array]:
        try:
            return {
                each.name: np.zeros(resolve(each.shape, self.state_dims), each.dtype.numpy)
                for each in self.state
            }
        except MemoryError:
            size = sum(each.bytes(self.state_dims) for each in self.state)
            raise MachineError(f"there is no room for the {size:,} bytes of {self.name}'s state") from None

    def __call__(
        self, inputs: Arrays | None = None, /, *, out: Any = None, stream: Any = None, **named: Any
    ) -> Any:
        given, out = self._named_arrays(inputs, named, out)
        self._check_call(given, out)
        request, arrays, outputs = self._host_call(given, out)
        tensors = {
            each.name: arrays[each.name].reshape(resolve(each.shape, request.dims)) for each in self.inputs
        }
        with self._lock if self.state else nullcontext():
            values = self._values
            self._require_ready()
            weights = self._arrays or {each.name: whole(each, values[each.name]) for each in self.weights}
            if self.state:
                self._arrays = weights
            computed = self._reference(tensors | weights | self._state)
            results = {name: np.array(value) for name, value in computed.items()}
        returned = dict(outputs)
        for tensor in self.outputs:
            if tensor.name not in out and any(library_of(array) is TORCH for array in given.values()):
                torch = sys.modules["torch"]
                dtype = getattr(torch, tensor.dtype.numpy.name)
                returned[tensor.name] = torch.empty(request.shapes[tensor.name], dtype=dtype, device="cpu")
            target = host_array(returned[tensor.name], tensor.name)
            np.copyto(target, results[tensor.name].reshape(target.shape))
        return self._result(returned | dict(out))

    def _write(
        self, values: Mapping[Weight, Values], given: Mapping[Weight, Any], stream: Any, check: bool
    ) -> None:
        values = {**values, **{weight: values_on_host(weight, value) for weight, value in given.items()}}
        # Copies, since the caller may change its arrays or overwrite its file.
        copies = {weight.name: in_memory(weight, each) for weight, each in values.items()}
        check_unchanged(values.values())
        with self._lock:
            self._begin_write()
            self._values, self._arrays = self._values | copies, {}
            self._missing -= copies.keys()

    def reset(self, stream: Any = None) -> None:
        with self._lock:
            self._require_open()
            self._state = self._zeros()
            self._note_reset()

    def warm(self, *, host: bool = False, stream: Any = None, **dims: int) -> None:
        self._require_open()
        find_bucket(self._plan.programs[0].buckets, dims)

    def check(self, stream: Any = None) -> None:
        self._require_open()

    def save(self, path: StrPath) -> None:
        self._require_open()
        replace(self._plan, values=self._values).save(path)

    @property
    def memory(self) -> Memory:
        return Memory(0, 0, 0)

    def close(self) -> None:
        with self._lock:
            self._closed, self._values, self._arrays, self._state = True, {}, {}, {}
