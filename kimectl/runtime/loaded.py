"""What `kimectl.load` returns, whatever the device."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kimectl.dtypes import Array
from kimectl.errors import InputError
from kimectl.files import StrPath
from kimectl.parameters import FLAG, expect
from kimectl.plan.model import Memory, Plan, Values
from kimectl.plan.weights import host_values, load_values
from kimectl.runtime.arrays import host_array, host_view, is_immutable
from kimectl.runtime.given import sort_given
from kimectl.runtime.request import Request, check_names, resolve_request
from kimectl.tensors import Tensor, Weight

Arrays = Mapping[str, Any]


class LoadedPlan(ABC):
    """A plan that is ready to call. Any number of threads may use it at once."""

    def __init__(self, plan: Plan, device: str) -> None:
        self._plan = replace(plan, values={})
        self._missing = set(plan.missing)
        self._closed = False
        self.name, self.device = plan.name, device
        self.inputs: tuple[Tensor, ...] = plan.inputs
        self.outputs: tuple[Tensor, ...] = plan.outputs
        self.weights: tuple[Weight, ...] = plan.weights

    @abstractmethod
    def __call__(
        self, inputs: Arrays | None = None, /, *, out: Any = None, stream: Any = None, **named: Any
    ) -> Any:
        """Runs the plan on inputs given by name. One output comes back as an array, several as a dict.

        `out` holds arrays to write outputs into, by name. `stream` replaces the array library's current one.
        """

    def refit(self, weights: StrPath | Arrays, partial: bool = False, stream: Any = None) -> None:
        """Replaces the weights in place, from a checkpoint or a dict: all of them or, on an error, none."""
        self._write(*self._new_values(weights, partial), stream)

    @abstractmethod
    def _write(self, values: Mapping[Weight, Values], given: Mapping[Weight, Any], stream: Any) -> None:
        """`values` are checked already, and `given` holds the caller's tensors, which are not."""

    @abstractmethod
    def warm(self, *, host: bool = False, stream: Any = None, **dims: int) -> None:
        """Builds the bucket that fits `dims`, or else every one. `host` prepares for NumPy arrays."""

    @abstractmethod
    def save(self, path: StrPath) -> None:
        """Writes the plan with its present weights."""

    @property
    @abstractmethod
    def memory(self) -> Memory:
        """The bytes that it holds on the device."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything. Graphs that captured its calls must not be replayed afterwards."""

    @property
    def key(self) -> str:
        """A hash of the plan that leaves its weights out."""
        return self._plan.key

    @property
    def buckets(self) -> list[dict[str, int]]:
        return [dict(bucket.dims) for bucket in self._plan.programs[0].buckets]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kimectl plan {self.name!r} on {self.device}>"

    def _require_open(self) -> None:
        if self._closed:
            raise InputError(f"{self.name} is closed")

    def _check_call(self, inputs: Collection[str], out: Arrays) -> None:
        self._require_open()
        if self._missing:
            missing = ", ".join(weight.name for weight in self.weights if weight.name in self._missing)
            raise InputError(f"{self.name} is stripped: it has no values for {missing}; refit it first")
        check_names(self._plan, inputs, out)
        for name, array in out.items():
            if is_immutable(array):
                raise InputError(f"the output '{name}' cannot be written to")

    def _named_arrays(self, inputs: Arrays | None, named: Arrays, out: Any) -> tuple[Arrays, Arrays]:
        """The inputs and outputs by name. A lone array stands for the only input, or the only output."""

        def by_name(given: Any, tensors: tuple[Tensor, ...], usage: str) -> Arrays:
            if given is None or isinstance(given, Mapping):
                return given or {}
            if len(tensors) != 1:
                raise InputError(
                    f"{self.name} needs {usage} by name: {', '.join(each.name for each in tensors)}"
                )
            return {tensors[0].name: given}

        return {**by_name(inputs, self.inputs, "its inputs"), **named}, by_name(
            out, self.outputs, "out= as a dict"
        )

    def _host_call(self, inputs: Arrays, out: Arrays) -> tuple[Request, dict[str, Array], dict[str, Array]]:
        """The request, inputs and outputs of a call on arrays in the host's memory."""
        arrays = {name: host_array(array, f"'{name}'") for name, array in {**inputs, **out}.items()}
        request = resolve_request(self._plan, {name: host_view(array) for name, array in arrays.items()})
        outputs = {
            each.name: arrays[each.name]
            if each.name in out
            else np.empty(request.shapes[each.name], each.dtype.numpy)
            for each in self.outputs
        }
        return request, {name: arrays[name] for name in inputs}, outputs

    def _result(self, outputs: Arrays) -> Any:
        if len(self.outputs) == 1:
            return outputs[self.outputs[0].name]
        return {tensor.name: outputs[tensor.name] for tensor in self.outputs}

    def _new_values(
        self, weights: StrPath | Arrays, partial: bool
    ) -> tuple[dict[Weight, Values], dict[Weight, Any]]:
        """The checked values of a checkpoint, or else the dict's unchecked value for each weight."""
        self._require_open()
        expect(FLAG, partial=partial)
        if isinstance(weights, str | os.PathLike):
            values = load_values(self.weights, weights, partial)
            return {weight: values[weight.name] for weight in self.weights if weight.name in values}, {}
        if not isinstance(weights, Mapping):
            raise InputError(f"refit takes a checkpoint's path or a dict, not a {type(weights).__name__}")
        return sort_given(self.weights, weights, partial)


def values_on_host(weight: Weight, value: Any) -> Values:
    raw = isinstance(value, bytes | bytearray | memoryview)
    return host_values(weight, value if raw else host_array(value, f"the weight '{weight.name}'"))
