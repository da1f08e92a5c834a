"""What a model's config.json says of its tensors."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.files import read_file
from kimectl.base.records import section

Section = Mapping[str, Any]

_LARGEST_FILE = 64 << 20
_LANGUAGE_HEADS = ("ForCausalLM", "ForMaskedLM", "ForConditionalGeneration", "LMHeadModel")
# Each method's packings that are read. The first is the usual one.
_METHODS = {"compressed-tensors": (), "fp8": (), "gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}


class ModelConfig:
    """The file is read when a question needs it. An absent one says nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    @cached_property
    def top(self) -> Section:
        return _read(self.path) if self.path else {}

    @cached_property
    def model_type(self) -> str:
        """It only adds a spelling of names, so a config that cannot be read is no reason to refuse."""
        try:
            return str(self.top.get("model_type", "")).replace("-", "_")
        except InputError:
            return ""

    @property
    def ties_embeddings(self) -> bool:
        for part in (self.top, section(self.top, "text_config")):
            if "tie_word_embeddings" in part:
                return part["tie_word_embeddings"] is True
        # transformers 4 leaves the key out where it is true. A model with no head would lack the tensor too.
        classes = self.top.get("architectures")
        return isinstance(classes, list) and any(str(name).endswith(_LANGUAGE_HEADS) for name in classes)

    @cached_property
    def _statements(self) -> dict[str, Section]:
        """The quantiser's settings, by how a message names their keys. GPTQ's tools add their own file."""
        parts = (self.top, section(self.top, "text_config"))
        keys = ("quantization_config", "compression_config")
        stated = next((found for part in parts for key in keys if (found := section(part, key))), {})
        statements = {f"{self.path}: `quantization_config.": stated} if stated else {}
        if self.path and (not stated or str(stated.get("quant_method")).lower() in ("gptq", "awq")):
            path = self.path.with_name("quantize_config.json")
            if own := _read(path):
                statements[f"{path}: `"] = own if stated else {"quant_method": "gptq", **own}
        return statements

    @property
    def quantization(self) -> Section:
        return next(iter(self._statements.values()), {})

    @cached_property
    def method(self) -> str:
        """How its weights are quantised, if they are. One that is not read is refused."""
        if not (stated := self.quantization):
            return ""
        place, usual = (
            next(iter(self._statements)),
            "compressed-tensors" if "config_groups" in stated else None,
        )
        if (method := str(stated.get("quant_method") or usual).lower()) not in _METHODS:
            raise _unread(place + "quant_method", method, _METHODS)
        if (sparse := section(stated, "sparsity_config").get("format", "dense")) != "dense":
            raise _unread(place + "sparsity_config.format", sparse, ["dense"])
        return method

    @cached_property
    def packing(self) -> str:
        """Of GPTQ or AWQ. Libraries differ in which file they believe, so both must agree."""
        if not (known := _METHODS.get(self.method)):
            return ""
        keys = ("version",) * (self.method == "awq") + ("checkpoint_format", "format")
        packings: dict[str, str] = {}
        for place, stated in self._statements.items():
            for key, harmless in (("is_marlin_format", "false"), ("rotation", "null")):
                if stated.get(key):
                    raise _unread(place + key, stated[key], [harmless])
            if key := next((key for key in keys if stated.get(key)), ""):
                if (packing := str(stated[key]).lower()) not in known:
                    raise _unread(place + key, packing, known)
                packings[packing] = f"{place}{key}` is {packing!r}"
        if len(packings) > 1:
            raise InputError(f"{', but '.join(packings.values())}; correct the one that is wrong")
        return next(iter(packings), known[0])

    @property
    def divides_by_scales(self) -> bool:
        """GPTQModel's `weight_scale_inv` is what its name says."""
        return self.quantization.get("weight_scale_semantics") == "inverse"

    @cached_property
    def _weights(self) -> list[Section]:
        """compressed-tensors' settings for each group of layers."""
        groups = _sections(section(self.quantization, "config_groups"))
        return [weights for group in groups if (weights := section(group, "weights"))]

    def _all_say(self, key: str, *values: object) -> bool:
        return bool(self._weights) and all(each.get(key) in values for each in self._weights)

    @property
    def bits(self) -> int:
        """Of compressed-tensors' packed codes."""
        return 8 if self._all_say("num_bits", 8) else 4

    @property
    def is_asymmetric(self) -> bool:
        return self._all_say("symmetric", False)

    @property
    def is_reordered(self) -> bool:
        if self.quantization.get("desc_act") is True:
            return self.method == "gptq" and not self.quantization.get("static_groups")
        return self._all_say("actorder", True, "group", "dynamic")

    @cached_property
    def tiles(self) -> set[tuple[int, int]]:
        """The rows and columns that share a scale, for each block or group size that it states."""
        stated = [self.quantization.get("weight_block_size")]
        if self.quantization.get("group_size") not in (None, -1):
            stated.append([1, self.quantization["group_size"]])
        for weights in self._weights:
            if block := weights.get("block_structure"):
                stated.append(block.split("x") if isinstance(block, str) else block)
            elif weights.get("group_size") not in (None, -1):
                stated.append([1, weights["group_size"]])
        return {self._tile(each) for each in stated if each is not None}

    def _tile(self, sizes: object) -> tuple[int, int]:
        words = [str(size) for size in sizes] if isinstance(sizes, list) else []
        if len(words) != 2 or not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
            raise InputError(f"{self.path} gives a block size of {str(sizes)[:60]}, not two positive numbers")
        return int(words[0]), int(words[1])

    @cached_property
    def rotates_activations(self) -> bool:
        """Layers share such a rotation, so its tensor is stored under only one of them."""
        groups = section(section(self.quantization, "transform_config"), "config_groups")
        uses = (
            use
            for group in _sections(groups)
            if isinstance(group.get("apply"), list)
            for use in group["apply"]
        )
        return any(isinstance(use, dict) and use.get("location") in ("input", "output") for use in uses)


def _unread(key: str, value: object, known: Iterable[str]) -> InputError:
    return InputError(
        f"{key}` is {str(value)[:60]!r}, which kimectl does not implement; it has {', '.join(known)}"
    )


def _read(path: Path) -> Section:
    if not os.path.lexists(path):
        return {}
    try:
        data = json.loads(read_file(path, _LARGEST_FILE, "a model's config"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a model's config: it holds no JSON object")
    return data


def _sections(parent: Section) -> Iterator[Section]:
    return (section(parent, key) for key in parent)
