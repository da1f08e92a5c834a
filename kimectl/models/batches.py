"""A caller's batch as calls of a plan: packed, cut to fit the buckets, and padded again."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape, round_up
from kimectl.base.tensors import Tensor
from kimectl.importers.card import Packing
from kimectl.plan.launch import ADDRESS_ALIGNMENT
from kimectl.runtime.arrays import TORCH, host_array, library_of
from kimectl.runtime.loaded import LoadedPlan

Outputs = dict[str, Any]

# Padding must never be an answer's likeliest start or end.
_PADDING = {"start_logits": -10000, "end_logits": -10000}
_LEAST_TABLE = 1 << 14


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

    def put(self, *arrays: Array) -> Sequence[Any]:
        """Each has one axis."""
        return arrays

    def given(self, array: Any, dtype: DType) -> Any:
        """As a plan takes it."""
        return array.astype(dtype.numpy, copy=False)

    def zeros(self, count: int) -> Any:
        return np.zeros(count, np.int64)

    def take(self, array: Any, rows: Any) -> Any:
        return array[rows]

    def with_row(self, array: Any, value: int) -> Any:
        """With one more row, which is full of `value`."""
        return np.concatenate([array, np.full((1, *array.shape[1:]), value, array.dtype)])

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
        return np.tile(np.arange(length), rows), self.zeros(rows * length), ends


class OnDevice(OnHost):
    """Work in torch, on the GPU of `like`. Only a batch with a mask waits for it."""

    def __init__(self, like: Any) -> None:
        self.library, self._like, self._device = sys.modules["torch"], like, like.device

    def read(self, value: Any, name: str) -> Any:
        if value is self._like:
            return value
        if library_of(value) is TORCH:
            return value.to(self._device)
        return OnHost(self._like).result(super().read(value, name))

    def put(self, *arrays: Array) -> Sequence[Any]:
        """In one upload."""
        starts = [0, *accumulate(round_up(each.nbytes, ADDRESS_ALIGNMENT) for each in arrays)]
        spans = [(slice(at, at + each.nbytes), each) for at, each in zip(starts, arrays, strict=False)]
        staged = np.empty(starts[-1], np.uint8)
        for span, each in spans:
            staged[span] = each.view(np.uint8)
        sent = self.library.from_numpy(staged).to(self._device)
        return [sent[span].view(_torch_type(each.dtype)) for span, each in spans]

    def given(self, array: Any, dtype: DType) -> Any:
        if array.dtype is not (wanted := _torch_type(dtype)) or not array.is_contiguous():
            array = array.to(wanted).contiguous()
        return array.clone() if array.data_ptr() % ADDRESS_ALIGNMENT else array

    def zeros(self, count: int) -> Any:
        return _tables(count, self._device, self._stream())[1][:count]

    def take(self, array: Any, rows: Any) -> Any:
        return array.index_select(0, rows)

    def with_row(self, array: Any, value: int) -> Any:
        return self.library.cat([array, array.new_full((1, *array.shape[1:]), value)])

    def is_integer(self, array: Any) -> bool:
        dtype = array.dtype
        return not (dtype.is_floating_point or dtype.is_complex or dtype is self.library.bool)

    def result(self, array: Any) -> Any:
        return array

    def whole_rows(self, rows: int, length: int) -> tuple[Any, Any, Any]:
        make = _whole_rows.__wrapped__ if (stream := self._stream()) is None else _whole_rows
        return make(rows, length, self._device, stream)

    def _stream(self) -> int | None:
        """Whose caches to use: a stream cannot see when another's entries are ready or freed.

        None in a capture, since a graph outlives them.
        """
        return None if self.library.cuda.is_current_stream_capturing() else TORCH.stream(self._device.index)


@cache
def _torch_type(dtype: DType | np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy_name if isinstance(dtype, DType) else dtype.name)


@lru_cache(maxsize=256)
def _whole_rows(rows: int, length: int, device: Any, stream: int | None) -> tuple[Any, Any, Any]:
    """One row needs only views of the tables."""
    tokens, torch = rows * length, sys.modules["torch"]
    numbers, zeros, lone_ends = _tables(tokens, device, stream)
    if rows == 1:
        return numbers[:tokens], zeros[:tokens], lone_ends[length]
    if not tokens:
        return numbers[:0], zeros[:0], lone_ends.new_zeros(rows)
    ends = torch.arange(length, tokens + 1, length, dtype=torch.int32, device=device)
    return numbers[:tokens] % length, zeros[:tokens], ends


def _tables(count: int, device: Any, stream: int | None) -> tuple[Any, Any, Any]:
    """The numbers up to `count` at least, as many zeros, and each number as an aligned i32 [1]."""
    make = _sized_tables.__wrapped__ if stream is None else _sized_tables
    return make(max(1 << count.bit_length(), _LEAST_TABLE), device, stream)


@lru_cache(maxsize=64)
def _sized_tables(size: int, device: Any, stream: int | None) -> tuple[Any, Any, Any]:
    torch = sys.modules["torch"]
    numbers = torch.arange(size, device=device)
    spaced = numbers[:, None].expand(size, ADDRESS_ALIGNMENT // DType.I32.bytes).int()
    return numbers, torch.zeros_like(numbers), spaced.contiguous()[:, :1]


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
        outputs = self._whole(arrays, shape, place) if mask is None else self._masked(arrays, mask, place)
        for tensor in self._by_token:
            outputs[tensor.name] = outputs[tensor.name].reshape(*shape, *outputs[tensor.name].shape[1:])
        return {name: place.result(array) for name, array in outputs.items() if name not in lacking}

    def _whole(self, arrays: Mapping[str, Any], shape: Sequence[int], place: OnHost) -> Outputs:
        rows, length = shape
        self._check_length(length if rows else 0)
        columns, zeros, ends = place.whole_rows(rows, length)
        arrays = {"position_ids": columns, "token_type_ids": zeros, **arrays}
        return self._packed(arrays, np.arange(rows + 1) * length, place, ends)

    def _masked(self, arrays: Mapping[str, Any], mask: Array, place: OnHost) -> Outputs:
        """An output with a row for each token gets one for each place in the mask."""
        found, firsts = np.flatnonzero(mask), np.arange(len(mask) + 1) * mask.shape[1]
        starts, count = found.searchsorted(firsts), len(found)
        lengths = starts[1:] - starts[:-1]
        columns = found - firsts[:-1].repeat(lengths)
        self._check_length(int(lengths.max() if "position_ids" in arrays else columns.max(initial=0) + 1))
        sources = np.full(mask.size if self._by_token else 0, count, np.int32)  # padding takes an added row
        if self._by_token:
            sources[found] = np.arange(count, dtype=np.int32)
        kept, columns, ends, sources = place.put(
            found.astype(np.int32), columns, starts[1:].astype(np.int32), sources
        )
        packed = {name: place.take(array, kept) for name, array in arrays.items()}
        packed = {"position_ids": columns, "token_type_ids": place.zeros(count), **packed}
        outputs = self._packed(packed, starts, place, ends)
        for name in (each.name for each in self._by_token):
            outputs[name] = place.take(place.with_row(outputs[name], _PADDING.get(name, 0)), sources)
        return outputs

    def run_lists(self, ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None) -> Outputs:
        """An output that has a row for each token comes as a list with an array for each sequence."""
        place, starts = OnHost(), np.cumsum([0, *map(len, ids)])
        rows = [np.array(row, np.int64) for row in ids]
        counts = self._packing.padding_id is not None
        positions = [self._counted(row[None], place)[0] if counts else np.arange(len(row)) for row in rows]
        arrays = {"input_ids": _flattened(rows), "position_ids": _flattened(positions)}
        arrays["token_type_ids"] = _flattened(types) if types else np.zeros_like(arrays["input_ids"])
        outputs = self._packed(arrays, starts, place, starts[1:])
        return outputs | {each.name: np.split(outputs[each.name], starts[1:])[:-1] for each in self._by_token}

    def _flat(self, name: str, array: Any, shape: tuple[int, ...], place: OnHost) -> Any:
        if name not in self._inputs and name != "token_type_ids":
            raise InputError(f"{self._plan.name} takes no {name}")
        if not place.is_integer(array):
            raise InputError(f"{name} is {array.dtype}, but must hold integers")
        if array.shape == shape:
            return array.ravel()
        if array.shape != (1, shape[1]):
            raise InputError(
                f"{name} has shape {format_shape(array.shape)}, but input_ids has {format_shape(shape)}"
            )
        return place.library.broadcast_to(array, shape).ravel()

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

    def _call(self, arrays: Mapping[str, Any], ends: Any, place: OnHost) -> Outputs:
        inputs = {**arrays, "ends": ends}
        given = {name: place.given(inputs[name], each.dtype) for name, each in self._inputs.items()}
        return _outputs(self._plan, given)

    def _packed(self, arrays: Mapping[str, Any], starts: Array, place: OnHost, ends: Any) -> Outputs:
        """`ends` is `starts[1:]`, in the place."""
        if len(starts) <= self._most_sequences + 1 and starts[-1] <= self._most_tokens:
            return self._call(arrays, ends, place)
        parts = []
        for first, stop in self._groups(starts):
            inputs = {name: array[starts[first] : starts[stop]] for name, array in arrays.items()}
            parts.append(self._call(inputs, ends[first:stop] - int(starts[first]), place))
        return _joined(parts, place)

    def _groups(self, starts: Array) -> Iterator[tuple[int, int]]:
        """The first sequence of each call, and the one after its last."""
        first, count = 0, len(starts) - 1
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
    if (ones := np.count_nonzero(mask)) == mask.size:
        return None
    if ones + np.count_nonzero(values == 0) != mask.size:
        raise InputError("attention_mask must hold 1 for a token and 0 for padding, and nothing else")
    return mask
