"""From the tensors that a match found to weights' values, checked before anything changes."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.sizes import format_shape
from kimectl.base.tensors import Weight
from kimectl.checkpoints.compressed import compressed_values
from kimectl.checkpoints.fitting import fitted_values, label
from kimectl.checkpoints.match import Match, Part
from kimectl.checkpoints.opening import Checkpoint, PlanTensor, open_checkpoint
from kimectl.tensorio.mapped import LazyTensor
from kimectl.tensorio.values import CheckpointValues, StackedValues, Values, check_unchanged

_MOST_FAULTS = 12


def load_values(
    weights: Sequence[Weight],
    path: StrPath,
    partial: bool = False,
    prefix: str = "",
    assets: Mapping[str, bytes] | None = None,
) -> dict[str, Values]:
    """The values that a checkpoint holds for `weights`, by their names. Its files stay open."""
    with opened(path, weights, assets) as checkpoint:
        match = Match(weights, checkpoint, prefix)
        match.require(partial)
        return file_values(checkpoint, matched_values(match, match.parts))


@contextmanager
def opened(
    path: StrPath, weights: Sequence[Weight], assets: Mapping[str, bytes] | None
) -> Iterator[Checkpoint]:
    checkpoint = _with_subfolders(open_checkpoint(path, weights, assets), weights)
    try:
        yield checkpoint
    except InputError:
        for file in checkpoint.files():  # half of a new file can fail any check
            file.check()
        raise


def file_values(checkpoint: Checkpoint, checked: Mapping[Weight, Values]) -> dict[str, Values]:
    """By their weights' names, and tied to all the files that were read."""
    files = checkpoint.files()
    values: dict[str, Values] = {
        weight.name: replace(each, files=each.files + files)
        if isinstance(each, CheckpointValues)
        else CheckpointValues(each, files)
        for weight, each in checked.items()
    }
    check_unchanged(values.values())
    return values


def _with_subfolders(checkpoint: Checkpoint, weights: Sequence[Weight]) -> Checkpoint:
    """`2_Dense/linear.weight` is in the checkpoint of the folder `2_Dense`, as in sentence-transformers."""
    assert checkpoint.path
    folder = checkpoint.path if os.path.isdir(checkpoint.path) else checkpoint.path.parent
    absent = (weight.source for weight in weights if weight.source not in checkpoint.tensors)
    names = {found[1] for source in absent if (found := re.match(r"(\w[\w-]*)/", source))}
    inner = {name: open_checkpoint(folder / name) for name in sorted(names) if os.path.isdir(folder / name)}
    if not inner:
        return checkpoint
    tensors = {
        f"{name}/{key}": tensor for name, each in inner.items() for key, tensor in each.tensors.items()
    }
    return replace(
        checkpoint,
        tensors={**checkpoint.tensors, **tensors},
        files=lambda: tuple(file for each in (checkpoint, *inner.values()) for file in each.files()),
    )


def matched_values(match: Match, weights: Iterable[Weight]) -> dict[Weight, Values]:
    values, faults = {}, []
    for weight in weights:
        parts = match.parts[weight]
        try:
            layers = [part_values(part, match.checkpoint) for part in parts]
            values[weight] = layers[0] if parts[0].weight == weight else StackedValues(weight, layers)
        except InputError as error:
            faults.append(match.checkpoint.blame(str(error)))
    if faults := list(dict.fromkeys(faults)):
        more = [f"and {len(faults) - _MOST_FAULTS} more"] if faults[_MOST_FAULTS:] else []
        raise InputError("\n".join([*faults[:_MOST_FAULTS], *more]))
    return values


def part_values(part: Part, checkpoint: Checkpoint) -> Values:
    weight, tensors = part.weight, {key: checkpoint.tensors[key] for key in part.keys}
    if part.keys != [part.key]:
        try:
            return compressed_values(weight, part.key, tensors, checkpoint.config)
        except InputError as error:
            raise InputError(f"{label(weight)} {error}") from None
    stored = tensors[part.key]
    if not (isinstance(stored, PlanTensor) and stored.weight.quantization):
        return fitted_values(weight, stored)
    if (stored.shape, stored.dtype, stored.weight.quantization) != (
        weight.shape,
        weight.dtype,
        weight.quantization,
    ):
        raise InputError(
            f"{label(weight)} is {_form(weight)}, but that plan holds it as {_form(stored.weight)}; "
            "use the checkpoint that the plan was made from"
        )
    return stored.values


def _form(weight: Weight) -> str:
    return f"{format_shape(weight.shape)} {weight.dtype} ({weight.quantization or 'not quantised'})"


def host_values(weight: Weight, value: Array | bytes | bytearray | memoryview) -> Values:
    """Checked values over `value`, which is not copied. Raw bytes are of the weight's own dtype."""
    if isinstance(value, bytes | bytearray | memoryview):
        raw, size = memoryview(value), math.prod(weight.shape) * weight.dtype.bytes
        if raw.nbytes != size:
            raise InputError(f"{label(weight)} takes {size:,} bytes, not {raw.nbytes:,}")
        value = np.frombuffer(raw if raw.c_contiguous else bytes(raw), weight.dtype.numpy)
        value = value.reshape(weight.stored_shape)
    return fitted_values(weight, LazyTensor.of(np.asarray(value)))
