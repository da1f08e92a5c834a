"""The tensors of a dict that is given to `refit`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kimectl.dtypes import Array
from kimectl.plan.compressed import keys_of
from kimectl.plan.mapped import Stored
from kimectl.plan.model import Values
from kimectl.plan.weights import checked_values, match_names
from kimectl.runtime.arrays import CUPY, TORCH, host_array, library_of
from kimectl.tensors import Weight


def sort_given(
    weights: Sequence[Weight], tensors: Mapping[str, Any], partial: bool
) -> tuple[dict[Weight, Values], dict[Weight, Any]]:
    """The checked values of the weights that come quantised, and each other weight's unchecked tensor."""
    values, plain = {}, {}
    claimed = {name for weight in weights for name in (weight.name, weight.source)}
    for weight, key in match_names(weights, tensors, partial).items():
        keys = [each for each in keys_of(weight, key, tensors) if each == key or each not in claimed]
        if keys == [key]:
            plain[weight] = tensors[key]
        else:
            stored = {each: Stored.of(_copy_to_host(tensors[each], f"'{each}'")) for each in keys}
            values[weight] = checked_values(weight, key, stored)
    return values, plain


def _copy_to_host(tensor: Any, label: str) -> Array:
    library = library_of(tensor)
    return host_array(
        tensor.cpu() if library is TORCH else tensor.get() if library is CUPY else tensor, label
    )
