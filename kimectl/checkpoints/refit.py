"""Replacing a plan's weights with no GPU and no compiler."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from kimectl.base.errors import InputError, suggest
from kimectl.base.files import StrPath
from kimectl.base.records import section
from kimectl.base.tensors import PLACEHOLDER, Weight
from kimectl.checkpoints.loading import file_values, matched_values, opened
from kimectl.checkpoints.match import Match
from kimectl.checkpoints.names import listing
from kimectl.checkpoints.opening import Checkpoint, PlanTensor
from kimectl.plan.model import Plan
from kimectl.tensorio.values import Values

_LARGEST_DIM = 2**31 - 1
_USERS = {"dims": "dim", "inputs": "input", "weights": "weight", "ops": "line", "kernels": "kernel"}
# The fields of tensors and kernels that hold no arithmetic.
_TEXTS = ("from", "ignore", "same_as", "dtype", "layout", "quantize", "transpose", "source", "function")


def refit(
    plan: Plan,
    path: StrPath,
    partial: bool = False,
    *,
    prefix: str = "",
    dims: Mapping[str, Any] | None = None,
    lora: StrPath | None = None,
) -> Plan:
    """`plan` with the checkpoint's values. If `partial`, weights that it lacks stay as they are."""
    new = with_dims(plan, dims or {})
    values, adapted = read_values(new, path, partial, prefix, lora)
    kept = plan.values.keys() - values.keys()
    check_renamed(plan, new, kept)
    return replace(with_adapted(new, adapted, kept), values={**plan.values, **values})


def read_values(
    plan: Plan, path: StrPath, partial: bool, prefix: str, lora: StrPath | None
) -> tuple[dict[str, Values], set[str]]:
    """The new values by their weights' names, and the names of those that hold an adapter."""
    # A prefix chooses a part of a larger model, which is then not the plan's.
    with opened(path, plan.weights, None if prefix else plan.assets) as checkpoint:
        match, merged = match_and_merge(plan, checkpoint, partial, prefix, lora)
        others = matched_values(match, [weight for weight in match.parts if weight not in merged])
        return file_values(checkpoint, {**others, **merged}), {
            each.name for each in merged or _adapted(match)
        }


def match_and_merge(
    plan: Plan, checkpoint: Checkpoint, partial: bool, prefix: str, lora: StrPath | None
) -> tuple[Match, dict[Weight, Values]]:
    """The checkpoint's match, and the checked values of the weights that the adapter changes."""
    if lora is None:
        match = Match(plan.weights, checkpoint, prefix)
        match.require(partial)
        return match, {}
    from kimectl.checkpoints.merging import Merge  # only now, to keep loading quick

    merge = Merge(plan, checkpoint, lora, prefix, partial)
    if adapted := _adapted(merge.match):
        raise InputError(
            f"{checkpoint.title} has an adapter merged into {listing([each.name for each in adapted])} "
            "already, and a second would add to it; give the base model's own weights"
        )
    return merge.match, merge.values


def _adapted(match: Match) -> list[Weight]:
    """The weights that another plan gives with an adapter in them."""
    if match.checkpoint.is_dict:
        return []
    found = ((weight, match.checkpoint.tensors[parts[0].keys[0]]) for weight, parts in match.parts.items())
    return [weight for weight, tensor in found if isinstance(tensor, PlanTensor) and tensor.weight.adapted]


def with_adapted(plan: Plan, adapted: Collection[str], kept: Collection[str]) -> Plan:
    """Records which new values hold an adapter. An earlier adapter must go or stay as a whole."""
    earlier = [weight.name for weight in plan.weights if weight.adapted]
    if not (earlier or adapted):
        return plan
    staying = [name for name in earlier if name in kept]
    if staying and (adapted or staying != earlier):
        raise InputError(
            f"an earlier adapter would stay merged in {listing(staying)}; "
            "give the base model's values for those too"
        )
    weights = (replace(each, adapted=each.name in adapted or each.name in staying) for each in plan.weights)
    return replace(plan, weights=tuple(weights))


def with_dims(plan: Plan, dims: Mapping[str, Any]) -> Plan:
    """The plan with other values for dims that only choose tensors, such as a layer's number."""
    if not dims:
        return plan
    entries, known = section(plan.spec, "weights"), section(plan.spec, "dims")
    templates = {name: str(section(entries, name).get("from") or "").strip() for name in entries}
    sizes = dict(known)
    for dim, size in dims.items():
        if dim not in known:
            raise InputError(f"the plan has no dim {dim!r}{suggest(dim, known)}")
        if user := _user(plan.spec, dim):
            raise InputError(f"a refit cannot set '{dim}', which {user} uses; compile again with --set")
        if not any(dim in _placeholders(template) for template in templates.values()):
            raise InputError(f"setting '{dim}' would change nothing: no `from:` name has {{{dim}}}")
        if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= int(size) <= _LARGEST_DIM:
            raise InputError(f"the dim '{dim}' takes a whole number from 0 to {_LARGEST_DIM}, not {size!r}")
        sizes[dim] = int(size)
    if not plan.dims_as_written:
        _check_none_follows(plan.spec, templates.values(), dims)
    weights = []
    for weight in plan.weights:
        template = templates.get(weight.name, "")
        if dims.keys() & _placeholders(template):
            for dim in _placeholders(template):
                if not isinstance(sizes.get(dim), int):
                    raise InputError(f"the dim '{dim}' is computed from others; set it too, or compile again")
            weight = replace(weight, source=PLACEHOLDER.sub(lambda dim: str(sizes[dim[1].strip()]), template))
        weights.append(weight)
    return replace(plan, spec={**plan.spec, "dims": sizes}, weights=tuple(weights))


def _check_none_follows(document: Mapping[str, Any], templates: Iterable[str], dims: Collection[str]) -> None:
    """Format 1 holds `next: layer + 1` as a number, so any dim below one that is set may have followed it.

    One that only gives sizes is safe, since the checkpoint's shapes are compared with the plan's.
    """
    known, choosing = section(document, "dims"), {name for each in templates for name in _placeholders(each)}
    computing = {part: document.get(part) for part in ("ops", "kernels")}
    first = min(map(list(known).index, dims))
    for dim, size in list(known.items())[first:]:
        if dim not in dims and isinstance(size, int) and (dim in choosing or _user(computing, dim)):
            advice = f"set '{dim}' too, or compile again" if not _user(document, dim) else "compile again"
            raise InputError(
                f"this plan is from an earlier kimectl, which did not record whether '{dim}' is computed "
                f"from '{list(known)[first]}'; {advice}"
            )


def check_renamed(old: Plan, new: Plan, kept: Collection[str]) -> None:
    """Refuses to keep one layer's values under another layer's name."""
    for before, after in zip(old.weights, new.weights, strict=True):
        if before.source != after.source and before.name in kept:
            raise InputError(
                f"'{after.source}' is not given, so the weight '{before.name}' would keep the values of "
                f"'{before.source}'; a refit that sets a dim must replace every weight whose name has it"
            )


def _placeholders(template: str) -> list[str]:
    return [name.strip() for name in PLACEHOLDER.findall(template)]


def _user(document: Mapping[str, Any], dim: str) -> str | None:
    """The first thing other than a `from:` name that mentions the dim."""
    for part, noun in _USERS.items():
        for name, entry in section(document, part).items():
            if isinstance(entry, Mapping):
                entry = [value for key, value in entry.items() if key not in _TEXTS]
            if any(dim in re.findall(r"\w+", text) for text in _texts(entry)):
                return f"the {noun} '{name}'"
    return None


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
