"""Finding weights' values in a checkpoint or a dict, and checking them before anything changes."""

import difflib
import heapq
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from kimectl.dtypes import Array, DType, find_dtype
from kimectl.errors import InputError, suggest
from kimectl.files import StrPath
from kimectl.plan.casts import may_overflow, overflows
from kimectl.plan.checkpoint import open_checkpoint
from kimectl.plan.mapped import Stored
from kimectl.plan.model import Values
from kimectl.plan.values import ArrayValues, row_chunks, whole
from kimectl.sizes import format_shape
from kimectl.tensors import Weight

__all__ = [
    "check_tensor",
    "host_values",
    "load_values",
    "match_names",
    "may_overflow",
    "overflow_error",
    "row_chunks",
    "stored_shape",
    "whole",
]

_MOST_SUGGESTIONS = 8


def load_values(weights: Sequence[Weight], path: StrPath, partial: bool = False) -> dict[str, Values]:
    """The values that a checkpoint holds for `weights`, by their names. The file stays mapped."""
    checkpoint = open_checkpoint(path)
    names, sources = set(checkpoint), {weight.source for weight in weights}
    found: dict[Weight, Stored] = {}
    for weight in weights:
        if weight.source in names:
            found[weight] = checkpoint[weight.source]
        elif weight.name in names and weight.name not in sources:
            found[weight] = checkpoint[weight.name]
    missing = [weight for weight in weights if weight not in found]
    if missing and not (partial and found):
        raise InputError(f"{path} lacks {len(missing)} of {len(weights)} weights:{_listing(missing, names)}")
    faults = []
    for weight, stored in found.items():
        try:
            check_tensor(_as_held(weight, stored), stored.shape, stored.dtype)
        except InputError as error:
            faults.append(f"{path}: {error}")
    if faults:
        raise InputError("\n".join(faults))
    values = {weight.name: _values(weight, stored) for weight, stored in found.items()}
    if spoiled := [weight for weight in found if _overflows(values[weight.name], found[weight].dtype)]:
        raise InputError("\n".join(f"{path}: {overflow_error(each, found[each].dtype)}" for each in spoiled))
    return dict(values)


def host_values(weight: Weight, value: Array | bytes | bytearray | memoryview) -> Values:
    """Checked values over `value`, which is not copied. Raw bytes are of the weight's own dtype."""
    if isinstance(value, bytes | bytearray | memoryview):
        raw = memoryview(value)
        if raw.nbytes != weight.bytes:
            raise InputError(f"{_label(weight)} takes {weight.bytes:,} bytes, not {raw.nbytes:,}")
        value = np.frombuffer(raw if raw.c_contiguous else bytes(raw), weight.dtype.numpy)
        value = value.reshape(stored_shape(weight))
    array = np.asarray(value)
    stored = Stored(array.shape, find_dtype(array.dtype.name) or array.dtype.name, lambda: array)
    check_tensor(weight, stored.shape, stored.dtype)
    values = _values(weight, stored)
    if _overflows(values, stored.dtype):
        raise overflow_error(weight, stored.dtype)
    return values


def match_names(weights: Sequence[Weight], keys: Iterable[str], partial: bool = False) -> dict[Weight, str]:
    """The key that gives each weight: its own name, or its source, which several weights may share."""
    given, sources = dict.fromkeys(keys), {weight.source for weight in weights}
    known = dict.fromkeys(name for weight in weights for name in (weight.name, weight.source))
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


def stored_shape(weight: Weight) -> tuple[int, ...]:
    """The shape that checkpoints and dicts must give."""
    return weight.shape[::-1] if weight.transpose else weight.shape


def check_tensor(weight: Weight, shape: Sequence[int], dtype: DType | str) -> None:
    """Refuses a tensor that cannot give the weight its values. A `str` names a type that kimectl lacks."""
    if tuple(shape) != (wanted := stored_shape(weight)):
        hint = ""
        if len(wanted) == 2 and tuple(shape) == wanted[::-1]:
            change = "drop `transpose: true` from" if weight.transpose else "add `transpose: true` to"
            hint = f"; its transpose would fit: transpose it, or {change} the weight in the spec"
        raise InputError(
            f"{_label(weight)} needs shape {format_shape(wanted)}, not {format_shape(shape)}{hint}"
        )
    if dtype != weight.dtype and not (isinstance(dtype, DType) and dtype.is_float and weight.dtype.is_float):
        raise InputError(f"{_label(weight)} is {weight.dtype}, and {dtype} values are not converted to that")


def overflow_error(weight: Weight, dtype: DType | str) -> InputError:
    return InputError(
        f"{_label(weight)} has {dtype} values that overflow {weight.dtype}, whose largest is "
        f"{weight.dtype.largest:g}; rescale them, or give the weight a wider dtype"
    )


def _label(weight: Weight) -> str:
    return f"the weight '{weight.name}'" + (
        f" (from '{weight.source}')" if weight.source != weight.name else ""
    )


def _as_held(weight: Weight, stored: Stored) -> Weight:
    return replace(weight, transpose=False) if stored.logical else weight


def _values(weight: Weight, stored: Stored) -> ArrayValues:
    stored.load()  # an archive's member is verified when it is first loaded
    return ArrayValues(weight, stored.load, _as_held(weight, stored).transpose)


def _overflows(values: ArrayValues, source: DType | str) -> bool:
    target = values.weight.dtype
    if not (isinstance(source, DType) and may_overflow(source, target) and values.weight.bytes):
        return False
    return any(overflows(block, source, target) for block in values.blocks())


def _listing(missing: Sequence[Weight], names: Collection[str]) -> str:
    hints = {each: _nearest(each.source, names) for each in missing[:_MOST_SUGGESTIONS]}
    return "".join(f"\n  {_label(weight)}{hints.get(weight, '')}" for weight in missing)


def _nearest(source: str, names: Collection[str]) -> str:
    # difflib takes seconds over a large model's names, so it sees only those that share the most parts.
    parts = set(source.split("."))
    close = heapq.nlargest(200, sorted(names), key=lambda name: len(parts.intersection(name.split("."))))
    prefixed = [name for name in close if name.endswith(f".{source}") or source.endswith(f".{name}")]
    if nearest := prefixed or difflib.get_close_matches(source, close, n=1):
        return f"; did you mean '{nearest[0]}'?"
    return f"; the checkpoint has {', '.join(close[:3]) or 'no tensors'}{', ...' * (len(close) > 3)}"
