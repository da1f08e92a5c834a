"""What `kimectl.load` returns, whatever the device."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.parameters import BY_NAME, FLAG, PATH, TEXT, expect
from kimectl.base.tensors import Tensor, Weight
from kimectl.checkpoints.match import Match
from kimectl.checkpoints.refit import check_renamed, match_and_merge, read_values, with_adapted, with_dims
from kimectl.plan.model import Memory, Plan
from kimectl.runtime.arrays import (
    Arrays,
    host_array,
    host_view,
    is_immutable,
)
from kimectl.runtime.call import Request, check_names, resolve_request
from kimectl.runtime.refit import dict_checkpoint, match_dict, sort_given
from kimectl.tensorio.values import Values


class LoadedPlan(ABC):
    """A plan that is ready to call. Any number of threads may use it at once."""

    def __init__(self, plan: Plan, device: str, state_dims: Mapping[str, int]) -> None:
        self._plan = replace(plan, values={})
        self._missing = set(plan.missing)
        self._closed = False
        self._refitting = threading.Lock()  # keeps the `from:` names in step with the values
        self.name, self.device = plan.name, device
        self.inputs: tuple[Tensor, ...] = plan.inputs
        self.outputs: tuple[Tensor, ...] = plan.outputs
        self.weights: tuple[Weight, ...] = plan.weights
        self.assets: Mapping[str, bytes] = plan.assets
        self.state: tuple[Tensor, ...] = plan.state
        self.state_dims: Mapping[str, int] = MappingProxyType(dict(state_dims))
        self.refits = 0  # how many have changed weights
        self.resets = 0
        self._state_used = False  # since the load or the last reset
        self._state_stale = False  # earlier weights computed it
        self._keeps_state = False  # as the refit under way was asked to

    @abstractmethod
    def __call__(
        self, inputs: Arrays | None = None, /, *, out: Any = None, stream: Any = None, **named: Any
    ) -> Any:
        """Runs the plan on inputs given by name. One output comes back as an array, several as a dict.

        `out` holds arrays to write outputs into, by name. `stream` replaces the array library's current one.
        """

    def refit(
        self,
        weights: StrPath | Arrays,
        partial: bool = False,
        stream: Any = None,
        *,
        prefix: str = "",
        dims: Mapping[str, int] | None = None,
        lora: StrPath | None = None,
        check: bool = True,
        keep_state: bool = False,
    ) -> None:
        """Replaces the weights in place, from a checkpoint or a dict: all of them or, on an error, none.

        Only tensors whose names start with `prefix` are used. `dims` gives new values to the placeholders
        of the `from:` names, which the plan then keeps. `check=False` skips the scan of device tensors.
        `lora` is the folder of a PEFT adapter, which is merged into the values that `weights` gives.
        If calls have written state, further ones are refused until `reset()`, unless `keep_state` is set.
        """
        self._require_open()
        expect(FLAG, partial=partial, check=check, keep_state=keep_state)
        expect(TEXT, prefix=prefix)
        expect(BY_NAME.or_none(), dims=dims)
        expect(PATH.or_none(), lora=lora)
        if not isinstance(weights, str | os.PathLike | Mapping):
            raise InputError(f"refit takes a checkpoint's path or a dict, not a {type(weights).__name__}")
        with self._refitting:
            plan = with_dims(self._plan, dims or {})
            if isinstance(weights, Mapping):
                match, merged = match_and_merge(plan, dict_checkpoint(weights), partial, prefix, lora)
                values, given = sort_given(match, weights, merged)
                values, adapted = values | merged, {each.name for each in merged}
            else:
                from kimectl.importers.assets import following, parsed_once  # only now, to keep loading quick

                weights = parsed_once(weights)
                plan = following(plan, weights, prefix)
                found, adapted = read_values(plan, weights, partial, prefix, lora)
                values, given = {each: found[each.name] for each in plan.weights if each.name in found}, {}
            self._keeps_state = keep_state
            self._replace(plan, values, given, adapted, stream, check)

    def _refit_present(self, tensors: Arrays, prefix: str) -> Match:
        """For `load_state_dict`, whose caller judges the absent weights and the stray keys of the match."""
        self._require_open()
        with self._refitting:
            match = match_dict(self.weights, tensors, prefix)
            if match.parts:
                self._keeps_state = False
                self._replace(self._plan, *sort_given(match, tensors), adapted=(), stream=None, check=True)
        return match

    def _replace(
        self,
        plan: Plan,
        values: Mapping[Weight, Values],
        given: Mapping[Weight, Any],
        adapted: Collection[str],
        stream: Any,
        check: bool,
    ) -> None:
        """Becomes `plan`, with these values in place of its own."""
        replaced = {each.name for each in (*values, *given)}
        kept = {each.name for each in plan.weights} - replaced - self._missing
        check_renamed(self._plan, plan, kept)
        plan = with_adapted(plan, adapted, kept)
        self._write(values, given, stream, check)
        self._plan, self.weights, self.assets = plan, plan.weights, plan.assets

    @abstractmethod
    def _write(
        self, values: Mapping[Weight, Values], given: Mapping[Weight, Any], stream: Any, check: bool
    ) -> None:
        """`values` are checked already, and `given` holds the caller's tensors, which are not."""

    def _begin_write(self) -> None:
        """For `_write`, under the lock that keeps calls out, just before the first weight changes."""
        if self.state and not self._keeps_state:
            if self._is_captured():
                raise InputError(
                    f"a graph has captured {self.name}, and its replays would go on with state that the old "
                    "weights computed; refit with keep_state=True, and then call reset() or start each "
                    "sequence again"
                )
            self._state_stale |= self._state_used
        self.refits += 1

    def _is_captured(self) -> bool:
        """Whether a caller's graph may still replay a call."""
        return False

    @abstractmethod
    def reset(self, stream: Any = None) -> None:
        """Sets the state to zeros, after the calls that were made so far."""

    def _note_reset(self) -> None:
        self._state_used = self._state_stale = False
        self.resets += 1

    @abstractmethod
    def warm(self, *, host: bool = False, stream: Any = None, **dims: int) -> None:
        """Builds the bucket that fits `dims`, or else every one. `host` prepares for NumPy arrays."""

    @abstractmethod
    def check(self, stream: Any = None) -> None:
        """Waits for the stream, and raises InputError if a call there met a value that it could not use."""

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

    def _require_ready(self) -> None:
        """Another thread may close the plan, or fail in a refit, even after a call was checked."""
        self._require_open()
        if self._missing:
            missing = ", ".join(weight.name for weight in self.weights if weight.name in self._missing)
            raise InputError(f"{self.name} is stripped: it has no values for {missing}; refit it first")
        if self._state_stale:
            raise InputError(
                f"{self.name} was refitted, and its state still holds what the old weights computed; call "
                "reset() and start each sequence again, or refit with keep_state=True"
            )
        self._state_used = True

    def _check_call(self, inputs: Collection[str], out: Arrays) -> None:
        self._require_ready()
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
