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
    def quantization(self) -> Section:
        parts = (self.top, section(self.top, "text_config"))
        keys = ("quantization_config", "compression_config")
        stated = next((found for part in parts for key in keys if (found := section(part, key))), {})
        # AutoGPTQ writes a file of its own.
        if not stated and self.path and (own := _read(self.path.with_name("quantize_config.json"))):
            return {"quant_method": "gptq", **own}
        return stated

    @cached_property
    def method(self) -> str:
        """How its weights are quantised, if they are. One that is not read is refused."""
        stated = self.quantization
        usual = "compressed-tensors" if "config_groups" in stated else None
        method = str(stated.get("quant_method") or usual).lower() if stated else ""
        if method and method not in _METHODS:
            raise self._unread("quant_method", method, _METHODS)
        if (sparse := section(stated, "sparsity_config").get("format", "dense")) != "dense":
            raise self._unread("sparsity_config.format", sparse, ["dense"])
        return method

    @cached_property
    def packing(self) -> str:
        """Of GPTQ or AWQ."""
        if not (known := _METHODS.get(self.method)):
            return ""
        if self.quantization.get("is_marlin_format"):
            raise self._unread("is_marlin_format", True, ["false"])
        keys = ("version",) * (self.method == "awq") + ("checkpoint_format", "format")
        key = next((key for key in keys if self.quantization.get(key)), "")
        if (packing := str(self.quantization.get(key, known[0])).lower()) not in known:
            raise self._unread(key, packing, known)
        return packing

    def _unread(self, key: str, value: object, known: Iterable[str]) -> InputError:
        return InputError(
            f"{self.path}: `quantization_config.{key}` is {str(value)[:60]!r}, which kimectl does not "
            f"implement; it has {', '.join(known)}"
        )

    @property
    def bits(self) -> int:
        """Of compressed-tensors' packed codes."""
        groups = _sections(section(self.quantization, "config_groups"))
        return 8 if {str(section(group, "weights").get("num_bits")) for group in groups} == {"8"} else 4

    @cached_property
    def tiles(self) -> set[tuple[int, int]]:
        """The rows and columns that share a scale, for each block or group size that it states."""
        stated = [self.quantization.get("weight_block_size")]
        if self.quantization.get("group_size") not in (None, -1):
            stated.append([1, self.quantization["group_size"]])
        for group in _sections(section(self.quantization, "config_groups")):
            weights = section(group, "weights")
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
