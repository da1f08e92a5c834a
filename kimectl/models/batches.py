"""A caller's batch as calls of a plan: packed, cut to fit the buckets, and padded again."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape
from kimectl.base.tensors import Tensor
from kimectl.importers.card import Packing
from kimectl.plan.launch import ADDRESS_ALIGNMENT
from kimectl.runtime.arrays import TORCH, host_array, library_of
from kimectl.runtime.loaded import LoadedPlan

Outputs = dict[str, Any]

# Padding must never be an answer's likeliest start or end.
_PADDING = {"start_logits": -10000, "end_logits": -10000}


class OnHost:
    """Work in NumPy. If `like` is a torch tensor, the results go to its device."""

    def __init__(self, like: Any = None) -> None:
        self.library: Any = np
        self._like = like

    def read(self, value: Any, name: str) -> Any:
        if library_of(value) is TORCH:
            value = value.cpu()
        elif not hasattr(value, "__array__"):
            try:
                value = np.asarray(value)
            except ValueError:
                raise InputError(
                    f"the rows of {name} differ in length; pad them, and give an attention_mask"
                ) from None
        return host_array(value, name)

    def put(self, array: Array) -> Any:
        return array

    def given(self, array: Any, dtype: DType) -> Any:
        """As a plan takes it."""
        return array.astype(dtype.numpy, copy=False)

    def full(self, shape: Sequence[int], value: int, dtype: DType) -> Any:
        return np.full(shape, value, dtype.numpy)

    def is_integer(self, array: Any) -> bool:
        return array.dtype.kind in "iu" or not array.size

    def result(self, array: Any) -> Any:
        if library_of(self._like) is not TORCH:
            return array
        torch = sys.modules["torch"]
        bits = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(self._like.device)

    def whole_rows(self, rows: int, length: int) -> tuple[Any, Any, Any]:
        """The columns, zeros and ends of a batch that has no padding."""
        ends = np.arange(1, rows + 1, dtype=np.int32) * np.int32(length)
        return np.tile(np.arange(length), rows), np.zeros(rows * length, np.int64), ends


class OnDevice(OnHost):
    """Work in torch, on the GPU of `like`. Nothing here waits for it, except to read a mask."""

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self.library, self._device = sys.modules["torch"], like.device

    def read(self, value: Any, name: str) -> Any:
        if library_of(value) is TORCH:
            return value.to(self._device)
        return OnHost(self._like).result(super().read(value, name))

    def put(self, array: Array) -> Any:
        return self.library.tensor(array, device=self._device)

    def given(self, array: Any, dtype: DType) -> Any:
        array = array.to(getattr(self.library, dtype.numpy_name)).contiguous()
        return array.clone() if array.data_ptr() % ADDRESS_ALIGNMENT else array

    def full(self, shape: Sequence[int], value: int, dtype: DType) -> Any:
        return self.library.full(
            shape, value, dtype=getattr(self.library, dtype.numpy_name), device=self._device
        )

    def is_integer(self, array: Any) -> bool:
        return not (array.is_floating_point() or array.is_complex() or array.dtype == self.library.bool)

    def result(self, array: Any) -> Any:
        return array

    def whole_rows(self, rows: int, length: int) -> tuple[Any, Any, Any]:
        # A graph outlives the cache's entries, and a stream cannot see when another's are ready or freed.
        make = _whole_rows.__wrapped__ if self.library.cuda.is_current_stream_capturing() else _whole_rows
        return make(rows, length, self._device, TORCH.stream(self._device.index))


@lru_cache(maxsize=256)
def _whole_rows(rows: int, length: int, device: Any, stream: int) -> tuple[Any, Any, Any]:
    torch = sys.modules["torch"]
    columns = torch.arange(length, device=device).repeat(rows)
    ends = torch.arange(1, rows + 1, dtype=torch.int32, device=device) * length
    return columns, torch.zeros_like(columns), ends


def workplace(like: Any, plan: LoadedPlan) -> OnHost:
    on_device = library_of(like) is TORCH and like.is_cuda and plan.device != "cpu"
    return OnDevice(like) if on_device else OnHost(like)


def _outputs(plan: LoadedPlan, inputs: Mapping[str, Any]) -> Outputs:
    result = plan(inputs)
    return result if len(plan.outputs) > 1 else {plan.outputs[0].name: result}


def _joined(parts: Sequence[Outputs], place: OnHost) -> Outputs:
    if len(parts) == 1:
        return parts[0]
    return {name: place.library.concatenate([part[name] for part in parts]) for name in parts[0]}


def _most(plan: LoadedPlan, tensor: Tensor) -> int:
    """The largest size of an input's first axis."""
    axis = tensor.shape[0]
    return plan.buckets[-1][axis] if isinstance(axis, str) else int(str(axis))


class Images:
    def __init__(self, plan: LoadedPlan) -> None:
        self._plan, self._input = plan, plan.inputs[0]
        self._most = _most(plan, self._input)

    def run(self, pixel_values: Any) -> Outputs:
        place, wanted = workplace(pixel_values, self._plan), self._input.shape
        pixels = place.read(pixel_values, "pixel_values")
        if tuple(pixels.shape[1:]) != wanted[1:]:
            raise InputError(
                f"pixel_values has shape {format_shape(pixels.shape)}, but {self._plan.name} was compiled "
                f"for {format_shape(wanted)}"
            )
        if "float" not in str(pixels.dtype):
            raise InputError(f"pixel_values is {pixels.dtype}; give floats, normalised as the model expects")
        parts = [
            _outputs(
                self._plan, {"pixel_values": place.given(pixels[at : at + self._most], self._input.dtype)}
            )
            for at in range(0, len(pixels) or 1, self._most)
        ]
        return {name: place.result(array) for name, array in _joined(parts, place).items()}


class Sequences:
    def __init__(self, plan: LoadedPlan, packing: Packing) -> None:
        self._plan, self._packing = plan, packing
        self._inputs = inputs = {tensor.name: tensor for tensor in plan.inputs}
        self._most_tokens, self._most_sequences = (
            _most(plan, inputs[name]) for name in ("input_ids", "ends")
        )
        self._by_token = [each for each in plan.outputs if each.shape[:1] == inputs["input_ids"].shape]

    def run(self, given: Mapping[str, Any], attention_mask: Any) -> Outputs:
        """`given` holds `input_ids` and any other inputs, all [batch, length], as the results are."""
        place = workplace(given["input_ids"], self._plan)
        arrays = {name: place.read(value, name) for name, value in given.items()}
        if len(shape := tuple(arrays["input_ids"].shape)) != 2:
            raise InputError(f"input_ids has shape {format_shape(shape)}, but must be [batch, length]")
        arrays = {name: self._flat(name, array, shape, place) for name, array in arrays.items()}
        mask = None if attention_mask is None else _read_mask(attention_mask, shape)
        lacking = () if mask is None else self._check_mask(mask)
        if self._packing.padding_id is not None and "position_ids" not in arrays:
            arrays["position_ids"] = self._counted(arrays["input_ids"].reshape(shape), place).reshape(-1)
        if mask is None:
            (columns, zeros, ends), lengths = place.whole_rows(*shape), np.full(shape[0], shape[1])
            last_column = shape[1]
        else:
            found, lengths = np.flatnonzero(mask), mask.sum(axis=1)
            kept, columns, zeros = place.put(np.stack([found, found % shape[1], np.zeros_like(found)]))
            arrays, ends = {name: array[kept] for name, array in arrays.items()}, None
            last_column = int(np.max(found % shape[1], initial=0)) + 1
        self._check_length(int(lengths.max(initial=0)) if "position_ids" in arrays else last_column)
        outputs = self._packed(
            {"position_ids": columns, "token_type_ids": zeros} | arrays, lengths, place, ends
        )
        for tensor in self._by_token:
            rows = outputs[tensor.name]
            if mask is not None:
                padded = place.full((mask.size, *rows.shape[1:]), _PADDING.get(tensor.name, 0), tensor.dtype)
                padded[kept], rows = rows, padded
            outputs[tensor.name] = rows.reshape((*shape, *rows.shape[1:]))
        return {name: place.result(array) for name, array in outputs.items() if name not in lacking}

    def run_lists(self, ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None) -> Outputs:
        """An output that has a row for each token comes as a list with an array for each sequence."""
        place, lengths = OnHost(), np.array([len(row) for row in ids], np.int64)
        rows = [np.array(row, np.int64) for row in ids]
        counts = self._packing.padding_id is not None
        positions = [self._counted(row[None], place)[0] if counts else np.arange(len(row)) for row in rows]
        arrays = {"input_ids": _flattened(rows), "position_ids": _flattened(positions)}
        arrays["token_type_ids"] = _flattened(types) if types else np.zeros_like(arrays["input_ids"])
        outputs = self._packed(arrays, lengths, place)
        return outputs | {
            each.name: np.split(outputs[each.name], np.cumsum(lengths))[:-1] for each in self._by_token
        }

    def _flat(self, name: str, array: Any, shape: tuple[int, ...], place: OnHost) -> Any:
        if name not in self._inputs and name != "token_type_ids":
            raise InputError(f"{self._plan.name} takes no {name}")
        if not place.is_integer(array):
            raise InputError(f"{name} is {array.dtype}, but must hold integers")
        if tuple(array.shape) == (1, shape[1]) != shape:
            array = place.library.broadcast_to(array, shape)
        if tuple(array.shape) != shape:
            raise InputError(
                f"{name} has shape {format_shape(array.shape)}, but input_ids has {format_shape(shape)}"
            )
        return array.reshape(-1)

    def _counted(self, ids: Any, place: OnHost) -> Any:
        """RoBERTa's positions, which follow the ids and not the mask."""
        is_token = ids != self._packing.padding_id
        return place.library.cumsum(is_token, 1) * is_token + self._packing.padding_id

    def _check_mask(self, mask: Array) -> tuple[str, ...]:
        """Gives the outputs that cannot be computed under it."""
        name, filled = self._plan.name, mask.any(axis=1)
        if (limit := self._packing.hole_span) is not None:
            spans = (mask.shape[1] - mask[:, ::-1].argmax(axis=1) - mask.argmax(axis=1)) * filled
            if len(rows := np.flatnonzero((spans > mask.sum(axis=1)) & (spans > limit))):
                raise InputError(
                    f"row {rows[0]} of attention_mask has a 0 between its ones; {name} depends on the "
                    "distances between tokens, which packing would change, so pad only at the ends"
                )
        if not len(rows := np.flatnonzero(filled & ~mask[:, 0])):
            return ()
        if all(each.name in self._packing.first_column for each in self._plan.outputs):
            raise InputError(
                f"row {rows[0]} of attention_mask starts with padding, but {name} classifies the first "
                "column; pad on the right"
            )
        return self._packing.first_column

    def _check_length(self, length: int) -> None:
        if self._packing.longest and length > self._packing.longest:
            raise InputError(
                f"a sequence reaches to token {length}, but {self._plan.name} has positions for "
                f"{self._packing.longest}; truncate it"
            )

    def _packed(self, arrays: Mapping[str, Any], lengths: Array, place: OnHost, ends: Any = None) -> Outputs:
        """`ends` saves an upload, if they are at hand."""
        starts, parts = np.concatenate([[0], np.cumsum(lengths)]), []
        for first, stop in self._groups(starts):
            if stop - first == len(lengths):
                inputs = {**arrays, "ends": place.put(starts[1:].astype(np.int32)) if ends is None else ends}
            else:
                inputs = {name: array[starts[first] : starts[stop]] for name, array in arrays.items()}
                rising = starts[first + 1 : stop + 1] - starts[first]
                inputs["ends"] = place.put(rising) if ends is None else ends[: stop - first]
            given = {name: place.given(inputs[name], each.dtype) for name, each in self._inputs.items()}
            parts.append(_outputs(self._plan, given))
        return _joined(parts, place)

    def _groups(self, starts: Array) -> Iterator[tuple[int, int]]:
        """The first sequence of each call, and the one after its last. An empty batch is one call."""
        first, count = 0, len(starts) - 1
        if count <= self._most_sequences and starts[-1] <= self._most_tokens:
            yield 0, count
            return
        while first < count:
            fitting = int(np.searchsorted(starts, starts[first] + self._most_tokens, side="right")) - 1
            if fitting == first:
                raise InputError(
                    f"sequence {first} has {starts[first + 1] - starts[first]} tokens, but the largest "
                    f"bucket of {self._plan.name} holds {self._most_tokens}; compile with a larger "
                    "--set tokens"
                )
            stop = min(fitting, first + self._most_sequences)
            yield first, stop
            first = stop


def _flattened(rows: Sequence[Any]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *(np.asarray(row, np.int64) for row in rows)])


def _read_mask(given: Any, shape: tuple[int, ...]) -> Array | None:
    """None if it hides nothing."""
    if (
        library_of(given) is TORCH
        and given.is_cuda
        and sys.modules["torch"].cuda.is_current_stream_capturing()
    ):
        raise InputError(
            "an attention_mask decides the sizes on the host, so it cannot be captured in a graph; "
            "leave it out, or capture packed calls of model.plan"
        )
    values = OnHost().read(given, "attention_mask")
    if values.shape != shape:
        raise InputError(
            f"attention_mask has shape {format_shape(values.shape)}, but input_ids has {format_shape(shape)}"
        )
    mask: Array = values == 1
    if mask.all():
        return None
    if not (mask | (values == 0)).all():
        raise InputError("attention_mask must hold 1 for a token and 0 for padding, and nothing else")
    return mask
