"""Finding weights' values in a checkpoint or a dict, and checking them before anything changes."""

import difflib
import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from kimectl.dtypes import Array
from kimectl.errors import InputError, suggest
from kimectl.files import StrPath
from kimectl.plan.checkpoint import PlanTensor, open_checkpoint
from kimectl.plan.compressed import PACKED, SCALES, compressed_values, is_compressed, keys_of
from kimectl.plan.fitting import fitted_values, label, stored_shape
from kimectl.plan.mapped import Stored
from kimectl.plan.model import Values
from kimectl.plan.stacks import INDEX, StackedValues, layers_of
from kimectl.sizes import format_shape
from kimectl.tensors import Weight

_MOST_SUGGESTIONS = 8


def load_values(weights: Sequence[Weight], path: StrPath, partial: bool = False) -> dict[str, Values]:
    """The values that a checkpoint holds for `weights`, by their names. The file stays mapped."""
    checkpoint = open_checkpoint(path)
    names, sources = set(checkpoint), {weight.source for weight in weights}
    searched = {weight: _find(weight, names, sources) for weight in weights}
    found = {weight: parts for weight, parts in searched.items() if isinstance(parts, dict)}
    lacking = {weight: part for weight, part in searched.items() if isinstance(part, Weight)}
    # A partial refit keeps a weight that is absent, but not one of which only some layers came.
    torn = any(part != weight and part != next(layers_of(weight)) for weight, part in lacking.items())
    if (missing := list(lacking.values())) and (torn or not (partial and found)):
        raise InputError(f"{path} lacks {len(missing)} of {len(weights)} weights:{_listing(missing, names)}")
    given = (each for parts in found.values() for each in parts.items())
    tensors = {each: checkpoint[each] for part, key in given for each in keys_of(part, key, names)}
    values, faults, unused = {}, [], names - tensors.keys()
    for weight, parts in found.items():
        try:
            for part, key in parts.items():
                _check_scaled(part, key, tensors, unused)
            layers = [checked_values(part, key, tensors) for part, key in parts.items()]
            values[weight.name] = layers[0] if weight in parts else StackedValues(weight, layers)
        except InputError as error:
            faults.append(str(error) if str(error).startswith(str(path)) else f"{path}: {error}")
    if faults:
        raise InputError("\n".join(faults))
    return values


def _find(weight: Weight, names: Collection[str], sources: Collection[str]) -> dict[Weight, str] | Weight:
    """The key of the weight, or of each of its layers. Or else the first of them that is missing."""
    if keys_of(weight, weight.source, names):
        return {weight: weight.source}
    if keys_of(weight, weight.name, names) and weight.name not in sources:
        return {weight: weight.name}
    if INDEX not in weight.source or len(weight.shape) < 2:
        return weight
    missing = next((layer for layer in layers_of(weight) if not keys_of(layer, layer.source, names)), None)
    return missing or {layer: layer.source for layer in layers_of(weight)}


def _check_scaled(weight: Weight, key: str, tensors: Mapping[str, Stored], unused: Collection[str]) -> None:
    """FP8 codes would pass for a wider weight's values, and be wrong by their scales."""
    for scale in (key + suffix for suffix in SCALES if key + suffix in unused):
        if not weight.quantization and weight.dtype.bytes > 1 and is_compressed(key, tensors):
            raise InputError(
                f"{label(weight)} comes as {tensors[key].dtype} codes, and nothing uses '{scale}'; "
                "add `quantize:` to the weight, or declare the scales as a weight"
            )


def checked_values(weight: Weight, key: str, tensors: Mapping[str, Stored]) -> Values:
    """The values that `tensors` hold under `key`, be they ordinary or quantised already."""
    if weight.quantization and is_compressed(key, tensors):
        try:
            return compressed_values(weight, key, tensors)
        except InputError as error:
            raise InputError(f"{label(weight)} {error}") from None
    stored = tensors[key]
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
        value = value.reshape(stored_shape(weight))
    return fitted_values(weight, Stored.of(np.asarray(value)))


def match_names(weights: Sequence[Weight], keys: Iterable[str], partial: bool = False) -> dict[Weight, str]:
    """The key that gives each weight: its own name, or its source, which several weights may share."""
    given, sources = dict.fromkeys(keys), {weight.source for weight in weights}
    known = dict.fromkeys(name for weight in weights for name in (weight.name, weight.source))
    # A weight that comes quantised is given by several keys, which its name then stands for.
    for weight in weights:
        for name in (weight.name, weight.source):
            for part in (key for key in keys_of(weight, name, given) if key not in known):
                given[name] = given.pop(part)
    if unknown := [key for key in given if key not in known]:
        others = f" (nor {', '.join(map(repr, unknown[1:6]))})" if unknown[1:] else ""
        raise InputError(f"the plan has no weight {unknown[0]!r}{others}{suggest(str(unknown[0]), known)}")
    matched = {weight: key for weight in weights for key in (weight.source, weight.name) if key in given}
    used = set(matched.values())
    for weight, key in matched.items():
        if key != weight.source and key in sources:
            raise InputError(
                f"'{key}' is both a weight's name and another weight's source; refit from a file"
            )
        if weight.source in given and weight.source not in used:
            raise InputError(f"the weight '{weight.name}' is given twice: also as '{weight.source}'")
    if weights and not matched:
        raise InputError(f"no weight is given; the plan has {', '.join(weight.name for weight in weights)}")
    if not partial and (missing := [weight.name for weight in weights if weight not in matched]):
        raise InputError(f"weights are missing: {', '.join(missing)}; pass partial=True to keep their values")
    return matched


def _listing(missing: Sequence[Weight], names: Collection[str]) -> str:
    hints = {each: _nearest(each.source, names) for each in missing[:_MOST_SUGGESTIONS]}
    return "".join(f"\n  {label(weight)}{hints.get(weight, '')}" for weight in missing)


def _nearest(source: str, names: Collection[str]) -> str:
    if source + PACKED in names:
        return f"; it is there as '{source}{PACKED}', so add `quantize:` to the weight"
    # difflib takes seconds over a large model's names, so it sees only those that share the most parts.
    parts = set(source.split("."))
    close = heapq.nlargest(200, sorted(names), key=lambda name: len(parts.intersection(name.split("."))))
    prefixed = [name for name in close if name.endswith(f".{source}") or source.endswith(f".{name}")]
    if nearest := prefixed or difflib.get_close_matches(source, close, n=1):
        return f"; did you mean '{nearest[0]}'?"
    return f"; the checkpoint has {', '.join(close[:3]) or 'no tensors'}{', ...' * (len(close) > 3)}"
