"""Checkpoints as people have them, each opened as a mapping from names to unread tensors."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, file_error, path_text
from kimectl.base.records import from_data
from kimectl.base.tensors import Weight
from kimectl.checkpoints.config import ModelConfig
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.tensorio.formats import Format, identify, needing_onnx
from kimectl.tensorio.mapped import LazyTensor, MappedFile, Stamp, map_file, stamp
from kimectl.tensorio.safetensors import Header, read_header, tensors_header
from kimectl.tensorio.values import ArrayValues, Values, whole

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.json)(?<!\.npz)(?<!\.kime)", re.ASCII)
_MOST_INDEX_BYTES = 100_000_000
_SAME_SAVE_SECONDS = 1  # small files that are copied together differ by less


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, LazyTensor]
    path: Path | None = None  # None for a caller's dict
    config: ModelConfig = field(default_factory=ModelConfig)
    # What the tensors that were taken so far depend on.
    files: Callable[[], tuple[MappedFile | Stamp, ...]] = tuple
    synonyms: Mapping[str, str] = field(default_factory=dict)  # other names that its tensors answer to

    @property
    def is_dict(self) -> bool:
        return self.path is None

    @property
    def title(self) -> str:
        return str(self.path or "the dict")

    def blame(self, fault: str) -> str:
        return fault if self.is_dict or fault.startswith(self.title) else f"{self.title}: {fault}"


def open_checkpoint(
    path: StrPath, weights: Sequence[Weight] = (), assets: Mapping[str, bytes] | None = None
) -> Checkpoint:
    """A safetensors file, an index of shards, a model's folder, an .npz archive, an ONNX model or a plan.

    A plan's weights have two names each, and `weights`, which are to be filled, choose between them. `assets`
    are those of the plan to be filled, which an ONNX model is compared with.
    """
    if not path_text(path, "a checkpoint"):
        raise InputError("the checkpoint's path is empty")
    given, path = path, Path(path)
    if advice := hub_advice(path):
        raise InputError(f"cannot read {path}: there is no such file or folder{advice}")
    if os.path.isdir(path):
        return replace(_open_folder(path, weights), path=path)
    data, config = map_file(path), ModelConfig(path.with_name("config.json"))
    match identify(path, data):
        case Format.SAFETENSORS:
            return Checkpoint(_with_aliases(read_header(path, data)), path, config, lambda: (data,))
        case Format.JSON if len(data) <= _MOST_INDEX_BYTES:
            shards = _Shards(path, data)
            return Checkpoint(shards, path, config, shards.files)
        case Format.NPZ:
            from kimectl.tensorio.npz import Archive

            return Checkpoint(Archive(path, data), path, config, lambda: (data,))
        case Format.ONNX:
            with needing_onnx():
                from kimectl.checkpoints.onnx.record import OnnxWeights

            model = OnnxWeights.open(given)
            tensors = model.tensors(assets or {})
            # Only plans of ONNX files and of folders have assets, and they use a layer's matrix as it is.
            synonyms = model.synonyms(tensors, is_plain=bool(assets))
            return Checkpoint(tensors, path, config, model.file.files, synonyms)
        case Format.PLAN:
            return _open_plan(path, read_plan(path), weights)
        case Format.PICKLE:
            raise _pickle_error(path)
        case other:
            raise InputError(
                f"{path} is not a checkpoint: it is {other.value}; "
                "give a .safetensors file, an index of shards, a model's folder, an .npz archive, an .onnx "
                "file or a plan"
            )


def hub_advice(path: Path) -> str:
    """The tail of a message, if an absent path looks like a model's name."""
    if not _HUB_NAME.fullmatch(str(path)) or os.path.lexists(path.parent):
        return ""
    return f"; if it names a Hugging Face model, `hf download {path}` fetches it and prints its folder"


def _with_aliases(header: Header) -> dict[str, LazyTensor]:
    """safetensors stores tied tensors once, and maps their other names to that one in its metadata."""
    tensors = header.tensors
    return {name: tensors[kept] for name, kept in header.metadata.items() if kept in tensors} | dict(tensors)


def _pickle_error(path: Path) -> InputError:
    return InputError(
        f"{path} is a pickle checkpoint, and loading one can run any code; convert it to safetensors with "
        "safetensors.torch.save_file(torch.load(PATH, weights_only=True), 'model.safetensors')"
    )


@dataclass(frozen=True, kw_only=True)
class PlanTensor(LazyTensor):
    """Another plan's weight."""

    weight: Weight
    values: Values


def _open_plan(path: Path, plan: Plan, weights: Sequence[Weight]) -> Checkpoint:
    held = {
        each: values for each in plan.weights if isinstance(values := plan.values.get(each.name), ArrayValues)
    }
    if not held:
        raise InputError(f"{path} is a stripped plan: it holds no weights")
    wanted = {weight.name: weight.source for weight in weights}
    sources, tensors = {weight.source for weight in held}, {}
    for weight, values in held.items():
        stored = PlanTensor(
            weight.shape, weight.dtype, _loader(weight, values), logical=True, weight=weight, values=values
        )
        tensors[weight.source] = stored
        # Under another `from:`, a weight of the same name is another layer's.
        asked_for = wanted.get(weight.name) == weight.source or weight.name in wanted.values()
        if asked_for and weight.name not in sources:
            tensors[weight.name] = stored
    return Checkpoint(tensors, path)


def _loader(weight: Weight, values: ArrayValues) -> Callable[[], Array]:
    return cache(partial(whole, weight, values)) if weight.quantization else values.load


def _open_folder(folder: Path, weights: Sequence[Weight]) -> Checkpoint:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise file_error("read", folder, error) from None
    if adapter := next(
        (name for name in names if name.startswith(("adapter_model.", "adapter_config."))), None
    ):
        raise InputError(
            f"{folder} holds a LoRA or other PEFT adapter ({adapter}); to merge it, refit with the base "
            "model as --weights and this folder as --lora (`lora=` in Python). If the base is in this folder "
            "too, name its own file"
        )
    indexes, files, archives, pickles = (
        [name for name in names if name.endswith(suffix)]
        for suffix in (".safetensors.index.json", ".safetensors", ".npz", _PICKLE_SUFFIXES)
    )
    usual = _usual_files(folder, names)
    if files and not (usual or indexes):
        return _merge(folder, files)
    if choices := usual or indexes or archives:
        if len(choices) > 1:
            raise InputError(
                f"{folder} holds several checkpoints, and some may be left from an earlier save; "
                f"name one of {', '.join(choices)}, or delete the others"
            )
        return open_checkpoint(folder / choices[0], weights)
    if pickles:
        raise _pickle_error(folder / pickles[0])
    deeper = [*folder.glob("snapshots/*/*.safetensors"), *folder.glob("*/*.safetensors")]
    meant = [each.parent for each in deeper] or [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    hint = f"; did you mean {min(meant)}?" if meant else ""
    raise InputError(f"{folder} holds no .safetensors or .npz file{hint}")


def _usual_files(folder: Path, names: Sequence[str]) -> list[str]:
    """The checkpoints under Hugging Face's names. Saving with another shard size leaves the old one there."""
    if _SINGLE not in names:
        return [_INDEX] if _INDEX in names else []
    if _INDEX in names:
        indexed = _Shards(folder / _INDEX, map_file(folder / _INDEX)).lists(_SINGLE)
        return [_INDEX] if indexed else [_SINGLE, _INDEX]
    shards = (name for name in names if (found := _NUMBERED.fullmatch(name)) and found[1] == "model-")
    return [_SINGLE, *shards][:2]


def _snapshot(mapped: Sequence[MappedFile], stamps: Iterable[Stamp]) -> tuple[MappedFile | Stamp, ...]:
    """One open file stays whole if it is renamed over. Of several, some may be from the next save."""
    return (*mapped, *stamps) if len(mapped) > 1 else tuple(mapped)


def _check_finished(index: Stamp, *shards: Stamp) -> None:
    """Refuses a save over an earlier one that has stopped between shards.

    A save writes the config, then the shards in order, and the index last. So its new files are younger than
    the old index, and the old shards are not. A download has its config before any shard, and so passes.
    """
    ended, config = index.status.st_mtime, stamp(Path(index.path).with_name("config.json"))
    is_new = [shard.status.st_mtime > ended + _SAME_SAVE_SECONDS for shard in shards]
    if len(set(is_new)) < 2 or is_new != sorted(is_new, reverse=True):
        return
    if config and not ended + _SAME_SAVE_SECONDS < config.status.st_mtime <= shards[0].status.st_mtime:
        return
    raise InputError(
        f"{shards[0].path} was written after its index, and {shards[is_new.index(False)].path} before, as "
        "when a save is unfinished; let it finish or, if all the shards belong together, touch the index"
    )


def _merge(folder: Path, files: list[str]) -> Checkpoint:
    """Shards that came without their index."""
    tensors: dict[str, LazyTensor] = {}
    mapped = []
    for file in files:
        if numbered := _NUMBERED.fullmatch(file):
            numbers = range(1, int(numbered[4]) + 1)
            for name in (f"{numbered[1]}{number:0{len(numbered[2])}}{numbered[3]}" for number in numbers):
                if name not in files:
                    raise InputError(f"the shard {folder / name} is missing; download it")
        mapped.append(map_file(folder / file))
        shard = _with_aliases(tensors_header(folder / file, mapped[-1]))
        if repeated := tensors.keys() & shard.keys():
            raise InputError(f"{folder} holds '{min(repeated)}' both in {file} and in another file; name one")
        tensors |= shard
    snapshot = _snapshot(mapped, (data.opened for data in mapped))
    return Checkpoint(tensors, folder, ModelConfig(folder / "config.json"), lambda: snapshot)


@dataclass(frozen=True)
class _Index:
    weight_map: Mapping[str, str]
    metadata: Any = None


class _Shards(Mapping[str, LazyTensor]):
    """A shard is opened when a tensor in it is wanted, so that one layer needs only its own shards."""

    def __init__(self, index: Path, data: MappedFile) -> None:
        try:
            content = from_data(_Index, json.loads(data.bytes_at(0, _MOST_INDEX_BYTES)))
        except (InputError, ValueError, RecursionError) as error:
            raise InputError(
                f"{index} is not an index of shards ({error}); give the model's folder"
            ) from None
        self._index, self._files = index, content.weight_map
        metadata = content.metadata if isinstance(content.metadata, dict) else {}
        self._kept = {
            name: kept for name, kept in metadata.items() if isinstance(kept, str) and kept in self._files
        }
        self._kept |= {name: name for name in self._files}
        self._mapped: list[MappedFile] = []
        self._opened: dict[str, Mapping[str, LazyTensor]] = {}
        for file in sorted(set(self._files.values())):
            # Judged by the name alone: in the hub's cache every shard is a link out of its folder.
            if file.startswith("/") or ".." in PurePosixPath(file).parts or not file.isprintable():
                raise InputError(f"{index} names {file!r}, which is outside its folder")
            if file.endswith(_PICKLE_SUFFIXES):
                raise _pickle_error(index.parent / file)
        stamps = (stamp(index.parent / file) for file in sorted(set(self._files.values())))
        self._stamps = [data.opened, *filter(None, stamps)]
        _check_finished(*self._stamps)

    def lists(self, file: str) -> bool:
        return file in self._files.values()

    def files(self) -> tuple[MappedFile | Stamp, ...]:
        return _snapshot(self._mapped, self._stamps)

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, name: object) -> bool:
        return name in self._kept

    def __getitem__(self, name: str) -> LazyTensor:
        name = self._kept[name]
        file = self._files[name]
        path = self._index.parent / file
        if file not in self._opened:
            if not os.path.exists(path):
                raise InputError(f"the shard {path}, which holds '{name}', is missing; download it")
            self._mapped.append(map_file(path))
            self._opened[file] = tensors_header(path, self._mapped[-1]).tensors
        if name not in self._opened[file]:
            raise InputError(f"{self._index} puts '{name}' in {file}, which lacks it; download both again")
        return self._opened[file][name]
