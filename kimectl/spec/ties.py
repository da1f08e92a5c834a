"""Weights that are one tensor of a checkpoint, and so are stored once.

A plan's spec says so with `same_as`. Where a stored spec does not, its plan holds both weights. A block's
weights need no such word: those with one source are always one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kimectl.base.errors import suggest
from kimectl.base.tensors import Weight
from kimectl.spec.entry import Entry


def find_ties(weights: Sequence[Weight], entries: Sequence[Entry], by_source: bool) -> dict[str, Weight]:
    """For each weight that is another, the first one that it is."""
    ties: dict[str, Weight] = {}
    earlier: dict[str, Weight] = {}
    firsts: dict[tuple[object, ...], Weight] = {}
    for weight, entry in zip(weights, entries, strict=True):
        fields: Mapping[str, Entry] = entry.value if isinstance(entry.value, dict) else {}
        if (named := fields.get("same_as")) and named.value is not None:
            if (name := named.text("a weight's name")) not in earlier:
                raise named.error(f"same_as: '{name}' is no weight above this one{suggest(name, earlier)}")
            if _held(earlier[name]) != _held(weight):
                raise named.error(
                    f"'{weight.name}' and '{name}' differ in their shape, dtype or quantisation"
                )
            ties[weight.name] = earlier[name]
        elif by_source or "." in weight.name:
            # As it is written, since a refit may give its placeholders other values.
            template = str(fields["from"].value).strip() if "from" in fields else weight.source
            if (first := firsts.setdefault((template, weight.source, _held(weight)), weight)) is not weight:
                ties[weight.name] = first
        earlier[weight.name] = ties.get(weight.name, weight)
    return ties


def _held(weight: Weight) -> tuple[object, ...]:
    """Codes are scaled along their rows, so a quantised weight is not its transpose's."""
    return (
        weight.stored_shape,
        weight.dtype,
        weight.coding,
        bool(weight.coding) and weight.transpose,
    )


def stored_weights(weights: Sequence[Weight], ties: Mapping[str, Weight]) -> tuple[Weight, ...]:
    stored = {weight.name: weight for weight in weights if weight.name not in ties}
    for weight in weights:
        if first := ties.get(weight.name):
            kept = stored[first.name]
            ignore = tuple(dict.fromkeys(kept.ignore + weight.ignore))
            stored[first.name] = replace(kept, ignore=ignore, aliases=(*kept.aliases, weight.name))
    return tuple(stored.values())
