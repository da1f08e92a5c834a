"""What a model's config.json says of its tensors."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.files import read_file
from kimectl.base.records import section

Section = Mapping[str, Any]

_LARGEST_FILE = 64 << 20
_LANGUAGE_HEADS = ("ForCausalLM", "ForMaskedLM", "ForConditionalGeneration", "LMHeadModel")


class ModelConfig:
    """The file is read when a question needs it. An absent one says nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    @cached_property
    def top(self) -> Section:
        if self.path is None or not os.path.lexists(self.path):
            return {}
        try:
            data = json.loads(read_file(self.path, _LARGEST_FILE, "a model's config"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path} is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise InputError(f"{self.path} is not a model's config: it holds no JSON object")
        return data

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

    @property
    def quantization(self) -> Section:
        parts = (self.top, section(self.top, "text_config"))
        keys = ("quantization_config", "compression_config")
        return next((found for part in parts for key in keys if (found := section(part, key))), {})

    @cached_property
    def tiles(self) -> set[tuple[int, int]]:
        """The rows and columns that share a scale, for each block or group size that it states."""
        stated = [self.quantization.get("weight_block_size")]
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


def _sections(parent: Section) -> Iterator[Section]:
    return (section(parent, key) for key in parent)
