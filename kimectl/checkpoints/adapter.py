"""A LoRA adapter as PEFT saves it: its config, and what each of its tensors is for."""

import math
import os
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, path_text
from kimectl.base.records import from_data
from kimectl.base.sizes import format_shape
from kimectl.checkpoints.config import ModelConfig
from kimectl.checkpoints.names import without_tools
from kimectl.tensorio.mapped import fetch, map_file
from kimectl.tensorio.safetensors import tensors_header

MERGE_ELSEWHERE = "merge it with PEFT's merge_and_unload(), and use that model's weights"
HEAD = "lm_head"

_CONFIG, _TENSORS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# They tell of the adapter's origin or its training, or act only through a field or a tensor that is checked.
_HARMLESS = {"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"}
_HARMLESS |= {"inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"}
_HARMLESS |= {"bias", "lora_bias", "modules_to_save", "modules_to_tie", "target_modules_to_tie"}
_HARMLESS |= {"layers_pattern", "merge_weights"}
_HARMLESS |= {f"{start}_config" for start in ("loftq", "eva", "corda", "astra", "lora_ga")}
_LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# With `bias: all`, a saved module's bias is there twice more, under names that PEFT does not load.
_COPY = re.compile(r"\.(?:original_module|modules_to_save(?:\.default)?)\.")
_PIECE = re.compile(
    r"(?P<module>.+?)(?P<nested>(?:\.base_layer)*)\.lora_"
    r"(?P<piece>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector(?=$|\.weight$))(?:\.weight)?"
)


@dataclass(frozen=True)
class _Settings:
    """The fields that are honoured, with PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    rank_pattern: Mapping[str, int] | None = None
    alpha_pattern: Mapping[str, float] | None = None
    target_modules: str | tuple[str, ...] | None = None
    exclude_modules: str | tuple[str, ...] | None = None
    target_parameters: tuple[str, ...] | None = None
    layers_to_transform: int | tuple[int, ...] | None = None


@dataclass(frozen=True)
class Update:
    """`scale * B @ A`, for one of the model's tensors. The texts are keys of the adapter's file."""

    kind: Literal["linear", "embedding", "experts"]
    a: str
    b: str
    rank: int
    scale: float
    magnitude: str | None  # DoRA's length for each output

    @property
    def keys(self) -> list[str]:
        return [self.a, self.b, *filter(None, [self.magnitude])]


class Adapter:
    """Its dicts are by the model's names for the tensors that they change."""

    def __init__(self, path: StrPath) -> None:
        self.path, self._config = _find_files(path)
        self._settings = _read_settings(self._config)
        self.fan_in_fan_out = self._settings.fan_in_fan_out
        self.file = map_file(self.path)
        stored = tensors_header(self.path, self.file).tensors
        self.tensors = {
            key: tensor
            for key, tensor in stored.items()
            if not (_COPY.search(key) and _COPY.sub(".", key) in stored)
        }
        if not self.tensors:
            raise InputError(f"{self.path} holds no tensors; save the adapter again")
        # A stack's experts all read the same two tensors, one after another.
        self.read: Callable[[str], Array] = lru_cache(maxsize=4)(self._read)
        self.updates: dict[str, Update] = {}
        self.bias_updates: dict[str, tuple[str, float]] = {}  # a key, and its scale
        self.replacements: dict[str, str] = {}  # trained whole, as `modules_to_save` and biases are
        layers: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for key in self.tensors:
            name = without_tools(key).removeprefix("base_model.model.")
            if found := _PIECE.fullmatch(name):
                layers[found["module"]][found["nested"].count(".")][found["piece"]] = key
            else:
                self.replacements[name.replace(".base_layer.", ".")] = key
        try:
            for module, wrappers in layers.items():
                innermost_first = [wrappers[depth] for depth in sorted(wrappers, reverse=True)]
                for parameter, pieces in self._parameters(module, innermost_first):
                    self._add(module, parameter, pieces)
        except (re.error, OverflowError) as error:
            pattern = repr(error.pattern) if isinstance(error, re.error) else "a pattern"
            raise InputError(f"{self._config}: {pattern} is no regular expression: {error}") from None

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}: {cause}")

    def described(self, key: str) -> str:
        return f"{key!r} {format_shape(self.tensors[key].shape)}"

    def _read(self, key: str) -> Array:
        tensor = self.tensors[key]
        if not (isinstance(tensor.dtype, DType) and tensor.dtype.is_float and tensor.dtype.bytes > 1):
            raise self.error(f"{key!r} is {tensor.dtype}, not floats of 16 bits or more")
        array = fetch(tensor.load())
        with np.errstate(invalid="ignore"):
            if not np.isfinite(array).all():
                raise self.error(f"{key!r} has NaN or infinite values; did its training diverge?")
        return array

    def _parameters(
        self, module: str, wrappers: list[dict[str, str]]
    ) -> Iterator[tuple[str | None, dict[str, str]]]:
        """Keys do not name a targeted parameter: PEFT wraps a module once for each, in the module's order."""
        targets = self._settings.target_parameters or ()
        leaves = {target.rpartition(".")[2] for target in targets}
        named = [leaf for leaf in sorted(leaves) if _selects(targets, f"{module}.{leaf}")]
        named = ["weight"] if "weight" in named else named
        if len(wrappers) == 1 and (not named or self._targets(module, by_default=False)):
            if not self._targets(module, by_default=not targets):
                raise self.error(
                    f"it has tensors for '{module}', which `target_modules`, `exclude_modules` or "
                    f"`layers_to_transform` in {_CONFIG} leaves out; are the two files from one save?"
                )
            return iter([(None, wrappers[0])])
        if len(named) != len(wrappers) or (len(named) > 1 and named != ["down_proj", "gate_up_proj"]):
            raise self.error(
                f"it does not show which of `target_parameters` each tensor of '{module}' is for; "
                f"{MERGE_ELSEWHERE}"
            )
        return zip(reversed(named), wrappers, strict=True)

    def _targets(self, module: str, by_default: bool) -> bool:
        targets, layers = self._settings.target_modules, self._settings.layers_to_transform
        if _selects(self._settings.exclude_modules or (), module):
            return False
        if module == HEAD and self._settings.ensure_weight_tying:
            return True
        if targets is None or targets == "all-linear":
            return by_default
        if isinstance(targets, tuple) and module not in targets and layers not in (None, ()):
            numbers = {int(word) for word in module.split(".") if word.isdecimal()}
            if numbers.isdisjoint(layers if isinstance(layers, tuple) else [layers]):
                return False
        return _selects(targets, module)

    def _add(self, module: str, parameter: str | None, pieces: dict[str, str]) -> None:
        settings, is_embedding = self._settings, "embedding_A" in pieces or "embedding_B" in pieces
        wanted = ["embedding_A", "embedding_B"] if is_embedding else ["A.weight", "B.weight"]
        wanted += ["magnitude_vector"] if settings.use_dora else []
        if absent := [piece for piece in wanted if piece not in pieces]:
            raise self.error(f"it lacks lora_{absent[0]} for '{module}'")
        if extra := pieces.keys() - {*wanted, "B.bias"}:
            raise self.error(f"{pieces[min(extra)]!r} has no meaning with the settings of {_CONFIG}")
        a, b = (pieces[piece] for piece in wanted[:2])
        target = f"{module}.{parameter}" if parameter else module
        rank = int(_patterned(settings.rank_pattern, target, settings.r))
        alpha = _patterned(settings.alpha_pattern, target, settings.lora_alpha)
        if rank < 1 or not math.isfinite(alpha):
            raise InputError(f"{self._config} gives '{target}' a rank of {rank} and an alpha of {alpha}")
        shapes = self.tensors[a].shape, self.tensors[b].shape
        if (
            min(map(len, shapes)) < 2
            or 0 in shapes[0] + shapes[1]
            or shapes[0][0] != math.prod(shapes[1][1:])
        ):
            raise self.error(f"{self.described(a)} and {self.described(b)} cannot be multiplied")
        is_stack = parameter not in (None, "weight") and shapes[0][0] > rank
        if shapes[0][0] % rank if is_stack else shapes[0][0] != rank:
            raise self.error(
                f"{self.described(a)} does not have the rank {rank} that `r` or `rank_pattern` in {_CONFIG} "
                "gives it; are the two files from one save?"
            )
        scale = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
        self.updates[f"{module}.{parameter or 'weight'}"] = Update(
            "embedding" if is_embedding else "experts" if is_stack else "linear",
            a,
            b,
            rank,
            scale,
            pieces.get("magnitude_vector"),
        )
        if "B.bias" in pieces:
            self.bias_updates[f"{module}.bias"] = pieces["B.bias"], scale


def _selects(targets: str | tuple[str, ...], name: str) -> bool:
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, name))
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _patterned(patterns: Mapping[str, float] | None, name: str, default: float) -> float:
    """The first pattern that matches the end of the name, from a dot on, decides."""
    found = (value for pattern, value in (patterns or {}).items() if re.match(rf"(.*\.)?({pattern})$", name))
    return next(found, (patterns or {}).get(name, default))


def _find_files(given: StrPath) -> tuple[Path, Path]:
    """The tensors and the config, from the folder or from either file."""
    if not path_text(given, "an adapter"):
        raise InputError("the adapter's path is empty")
    path = Path(given)
    if not os.path.exists(path):
        raise InputError(
            f"cannot read {path}: there is no such file or folder; "
            "for an adapter on Hugging Face, `hf download NAME` fetches it and prints its folder"
        )
    folder = path if os.path.isdir(path) else path.parent
    if not os.path.lexists(folder / _CONFIG):
        deeper = sorted(folder.glob(f"*/{_CONFIG}")) if folder == path else []
        hint = f"did you mean {deeper[0].parent}?" if deeper else "give a folder that PEFT saved"
        raise InputError(f"{folder} has no {_CONFIG}, which says how to scale an adapter; {hint}")
    if path in (folder, folder / _CONFIG):
        is_pickled = os.path.lexists(folder / _PICKLE) and not os.path.lexists(folder / _TENSORS)
        path = folder / (_PICKLE if is_pickled else _TENSORS)
    if path.suffix in (".bin", ".pt", ".pth"):
        raise InputError(
            f"{path} is a pickle, and loading one can run any code; convert it with "
            f"safetensors.torch.save_file(torch.load(PATH, weights_only=True), '{_TENSORS}')"
        )
    return path, folder / _CONFIG


def _read_settings(path: Path) -> _Settings:
    stated = {key: value for key, value in ModelConfig(path).top.items() if value is not None}
    if (kind := stated.get("peft_type")) != "LORA":
        raise InputError(
            f"{path}: `peft_type` is {reprlib.repr(kind)}, and kimectl merges only LORA; {MERGE_ELSEWHERE}"
        )
    for key in sorted(stated.keys() - _HARMLESS - {field.name for field in fields(_Settings)}):
        if stated[key] or (stated[key] == {} and key.endswith("_config")):
            raise InputError(
                f"{path}: `{key}` is {reprlib.repr(stated[key])}, which kimectl does not implement; "
                f"if PEFT can merge this adapter, {MERGE_ELSEWHERE}"
            )
    try:
        settings = from_data(_Settings, stated)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if str(settings.init_lora_weights).lower() not in _LEAVE_THE_BASE:
        raise InputError(
            f"{path}: `init_lora_weights` is {settings.init_lora_weights!r}, so the adapter may belong to "
            "a base that its initialisation changed; save it as plain LoRA with PEFT's "
            f"`path_initial_model_for_weight_conversion`, or {MERGE_ELSEWHERE}"
        )
    return settings
