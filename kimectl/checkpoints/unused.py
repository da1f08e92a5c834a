"""Tensors that a spec leaves unused in a layer that it reads. Most of them change what the layer computes."""

import bisect
import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.tensors import INDEX, Weight
from kimectl.checkpoints.codes import is_plain_order
from kimectl.checkpoints.compressed import (
    PACKED,
    QWEIGHT,
    SCALES,
    is_symmetric,
    packed_floats,
    plain_name,
    takes_codes,
)
from kimectl.checkpoints.fitting import label
from kimectl.checkpoints.names import listing, respelling, without_tools, without_wrappers
from kimectl.checkpoints.opening import Checkpoint
from kimectl.tensorio.mapped import fetch

# What `ignore:` calls the tensors past a stack's first axis, and the rotations that config.json names.
SURPLUS = "surplus_experts"
ROTATIONS = "transform_config"

# Counters, buffers that a model computes again, and the scales of attention's cache.
_HARMLESS = re.compile(
    r"num_batches_tracked|position_ids|token_type_ids|(original_)?inv_freq|_extra_state|weight_shape"
    r"|(q|k|v|kv|prob)_(scale|zero_point)"
)
# These say how to quantise a layer's input. Beside a weight with `quantize:`, it stays in 16 bits.
_ACTIVATION_SCALES = ("input_scale", "input_zero_point")
_FORMS = re.compile(
    r"(?<![^.])(?:(?P<lora>(?:lora_\w+|base_layer)(?![^.]))|(?P<packed>(?:qweight|qzeros)$)"
    r"|(?P<bitsandbytes>(?:absmax|quant_map|quant_state\.\w+|SCB)$)|(?P<mxfp4>\w+_blocks$)"
    r"|(?P<nvfp4>weight_(?:global_scale|scale_2)$)"
    r"|(?P<computed>parametrizations\.|weight_(?:g|v|orig|mask)$))"
)
# A name with no dot has no layer, so only these endings tie another tensor to it.
_ENDINGS = re.compile(
    r"|_(bias|packed|blocks|scales?|scale_inv|pre_quant_scale|zero_point|g_idx)|\.(absmax|quant_|lora_).*"
)
_REQUANTISING_ADVICE = "use the unquantised model, or a compressed-tensors, GPTQ or AWQ checkpoint"


@dataclass(frozen=True)
class Place:
    """A name under which a weight was looked for. A stack's has a `*`."""

    weight: Weight
    name: str
    found: bool
    bare: bool  # the name tells no layer, or a layer that only shares this tensor with the weight's


class _Sorted:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def under(self, start: str) -> Iterator[str]:
        first = bisect.bisect_left(self._names, start)
        rest = (self._names[index] for index in range(first, len(self._names)))
        return itertools.takewhile(lambda name: name.startswith(start), rest)

    def beside(self, place: Place, name: str) -> Iterator[tuple[str, str]]:
        """The names that belong with `name`, each with what `ignore:` calls it."""
        layer, dot, leaf = name.rpartition(".")
        start = len(layer + dot)
        if place.bare:
            endings = (each for each in self.under(name) if _ENDINGS.fullmatch(each[len(name) :]))
            yield from ((each, each[start:]) for each in endings)
            return
        # A module that has a `weight` is a layer, with all that it holds. Any other parameter may be
        # a container's, whose submodules are layers of their own.
        is_layer = bool(layer) and leaf.startswith("weight")
        for each in self.under(layer + dot):
            rest = each[start:]
            sibling = "." not in rest and (rest == leaf or not (rest.isdecimal() and leaf.isdecimal()))
            if is_layer or sibling or _FORMS.match(rest.removeprefix(f"{leaf}.")):
                yield each, rest

    def around(self, place: Place, name: str) -> Iterator[tuple[str, str]]:
        """As `beside`, for each expert if the name is a stack's."""
        yield from self.beside(place, name)
        if INDEX not in name or len(place.weight.shape) < 2:
            return
        head = name.partition(INDEX)[0]
        numbers = (re.match("[0-9]{1,10}", each[len(head) :]) for each in self.under(head))
        for index in sorted({int(number[0]) for number in numbers if number}):
            expert = name.replace(INDEX, str(index))
            for each, word in self.beside(place, expert):
                if index < place.weight.shape[0]:
                    yield each, word
                elif plain_name(each) == expert:
                    yield each, SURPLUS


def judge_unused(
    places: Sequence[Place], unused: Mapping[str, str], checkpoint: Checkpoint, prefix: str
) -> tuple[list[str], set[str]]:
    """Why the tensors cannot be used, if they cannot; and the keys that belong to layers that are read.

    `unused` maps names, spelt as in `places` and so without `prefix`, to the checkpoint's keys.
    """
    names = _Sorted(unused)
    marked = {without_wrappers(prefix + name): key for name, key in unused.items() if _FORMS.search(name)}
    # An adapter's names have PEFT's prefix, even beside those of its base, and so may lie outside `prefix`.
    outside = (
        key for key in checkpoint.tensors if ".lora_" in key and not without_tools(key).startswith(prefix)
    )
    marked |= {without_wrappers(without_tools(key)): key for key in outside}
    unwrapped = _Sorted(marked)
    words: dict[Place, dict[str, str]] = {}
    for place in places:
        words[place] = {unused[name]: word for name, word in names.around(place, place.name)}
        if marked and (name := without_wrappers(prefix + place.name)).count("."):
            words[place] |= {marked[each]: word for each, word in unwrapped.around(place, name)}
    settled = {key for place in places for key, word in words[place].items() if ignores(place.weight, word)}
    faults = []
    for place in sorted(places, key=lambda each: (not each.found, -len(each.weight.shape))):
        left = {key: word for key, word in words[place].items() if key not in settled}
        settled.update(left)
        if harmful := {
            key: word for key, word in left.items() if not _is_harmless(place, key, word, checkpoint)
        }:
            faults.append(_fault(place, harmful, checkpoint))
    return faults, settled


def rotation_faults(weights: Iterable[Weight], checkpoint: Checkpoint) -> list[str]:
    return [
        f"{label(weight)} may need its activations rotated, as {checkpoint.config.path} says under "
        f"`{ROTATIONS}`; {_ignoring(weight, [ROTATIONS])}"
        for weight in weights
        if (takes_codes(weight) or weight.dtype.bytes == 1)
        and not ignores(weight, ROTATIONS)
        and checkpoint.config.rotates_activations
    ]


def ignores(weight: Weight, word: str) -> bool:
    return any(word == pattern or fnmatch.fnmatchcase(word, pattern) for pattern in weight.ignore)


def _is_harmless(place: Place, key: str, word: str, checkpoint: Checkpoint) -> bool:
    # Beside a weight that is itself called `k`, `k_scale` is that weight's.
    own = word.removesuffix("_scale").removesuffix("_zero_point") == place.name.rpartition(".")[2]
    if _HARMLESS.fullmatch(word.rpartition(".")[2]) and not own:
        return True
    if takes_codes(place.weight) and word in _ACTIVATION_SCALES:
        return True
    if word == "bias" and key.removesuffix(word) + QWEIGHT in checkpoint.tensors:  # AutoGPTQ adds zeros
        return not fetch(checkpoint.tensors[key].load()).any()
    if word.endswith("zero_point"):
        return is_symmetric(checkpoint.tensors[key])
    return word.endswith("g_idx") and is_plain_order(checkpoint.tensors[key])


def foreign_form(keys: Iterable[str], checkpoint: Checkpoint) -> str | None:
    """The end of a sentence about a layer, if these tensors show it to be in a form that is not read."""
    for key in keys:
        found = _FORMS.search(key)
        if found and found.lastgroup == "lora":
            return (
                f"has a LoRA or other PEFT adapter ({key!r}); refit from the base model with the adapter's "
                "folder as --lora (`lora=` in Python), or merge it with PEFT's merge_and_unload()"
            )
        if found and found.lastgroup == "computed":
            return (
                f"is computed from other tensors ({key!r}), as by weight norm or pruning; make it permanent, "
                "as torch.nn.utils.parametrize.remove_parametrizations does, and save the model again"
            )
        if found:
            form = _quantizer(str(found.lastgroup), key, checkpoint)
        elif key.endswith(PACKED) and checkpoint.tensors[key].dtype is DType.U8:
            form = packed_floats(key.removesuffix(PACKED), checkpoint.tensors)
        else:
            continue
        if found and found.lastgroup == "packed":
            return (
                f"is in a layer that is quantised as {form} ({key!r}), which only a weight with `quantize:` "
                "reads; compile a plan for this checkpoint"
            )
        return f"is quantised as {form} ({key!r}), which kimectl does not read; {_REQUANTISING_ADVICE}"
    return None


def _quantizer(kind: str, key: str, checkpoint: Checkpoint) -> str:
    if kind == "bitsandbytes":
        return "bitsandbytes' int8" if key.endswith("SCB") else "bitsandbytes' NF4 or FP4"
    if kind != "packed":
        return kind.upper()
    if (method := str(checkpoint.config.quantization.get("quant_method")).upper()) in ("GPTQ", "AWQ"):
        return method
    return "GPTQ" if re.sub(r"\w+$", "g_idx", key) in checkpoint.tensors else "GPTQ or AWQ"


def _fault(place: Place, harmful: Mapping[str, str], checkpoint: Checkpoint) -> str:
    weight, leaf = place.weight, place.name.rpartition(".")[2]
    keys, words = listing(harmful), list(dict.fromkeys(harmful.values()))
    if words != [SURPLUS] and (form := foreign_form(harmful, checkpoint)):
        return f"{label(weight)} {form}"
    if not weight.quantization and not place.found and leaf + PACKED in words:
        return f"{label(weight)} comes quantised, as {keys}; add `quantize:` to the weight"
    if not place.found:
        advice = respelling(leaf, words) or f"; correct its `from:`, or {_ignoring(weight, words)}"
        return f"{label(weight)} is absent, but its layer has {keys}{advice}"
    if words == [SURPLUS]:
        return (
            f"{label(weight)} takes {weight.shape[0]} experts, and leaves {keys} unused; "
            f"lengthen its first axis, or {_ignoring(weight, words)}"
        )
    advice = f"declare {'each' if len(harmful) > 1 else 'it'} as a weight"
    if not weight.quantization and weight.dtype.bytes == 2 and any(leaf + end in words for end in SCALES):
        advice = f"add `quantize:` to the weight if it comes as codes, or {advice}"
    return f"{label(weight)} leaves {keys} unused in its layer; {advice}, or {_ignoring(weight, words)}"


def _ignoring(weight: Weight, words: Sequence[str]) -> str:
    entries = ", ".join(word if re.fullmatch(r"[\w.]+", word) else repr(word) for word in words[:8])
    return f"if the spec is right as it is, add `ignore: [{entries}]` to '{weight.name}' and compile again"
