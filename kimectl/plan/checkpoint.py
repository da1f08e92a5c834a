"""Checkpoints as people have them, each opened as a mapping from names to unread tensors."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath

from kimectl.dtypes import Array
from kimectl.errors import InputError
from kimectl.files import StrPath, file_error, path_text
from kimectl.plan.file import read_plan
from kimectl.plan.formats import Format, identify
from kimectl.plan.mapped import Stored, map_file
from kimectl.plan.model import Plan, Values
from kimectl.plan.safetensors import open_tensors, read_header
from kimectl.plan.values import ArrayValues, whole
from kimectl.records import from_data
from kimectl.tensors import Weight

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.json)(?<!\.npz)(?<!\.kime)", re.ASCII)
_MOST_INDEX_BYTES = 100_000_000


def open_checkpoint(path: StrPath) -> Mapping[str, Stored]:
    """A safetensors file, an index of shards, a model's folder, an .npz archive or a plan."""
    if not path_text(path, "a checkpoint"):
        raise InputError("the checkpoint's path is empty")
    path = Path(path)
    if _HUB_NAME.fullmatch(str(path)) and not os.path.lexists(path.parent):
        raise InputError(
            f"cannot read {path}: there is no such file or folder; "
            f"if it names a Hugging Face model, `hf download {path}` fetches it and prints its folder"
        )
    if os.path.isdir(path):
        return _open_folder(path)
    data = map_file(path)
    match identify(path, data):
        case Format.SAFETENSORS:
            return read_header(path, data).tensors
        case Format.JSON if len(data) <= _MOST_INDEX_BYTES:
            return _Shards(path, data[:])
        case Format.NPZ:
            from kimectl.plan.npz import Archive

            return Archive(path, data)
        case Format.PLAN:
            return _plan_tensors(path, read_plan(path))
        case Format.PICKLE:
            raise _pickle_error(path)
        case other:
            raise InputError(
                f"{path} is not a checkpoint: it is {other.value}; "
                "give a .safetensors file, an index of shards, a model's folder, an .npz archive or a plan"
            )


def _pickle_error(path: Path) -> InputError:
    return InputError(
        f"{path} is a pickle checkpoint, and loading one can run any code; convert it to safetensors with "
        "safetensors.torch.save_file(torch.load(PATH, weights_only=True), 'model.safetensors')"
    )


@dataclass(frozen=True, kw_only=True)
class PlanTensor(Stored):
    """Another plan's weight."""

    weight: Weight
    values: Values


def _plan_tensors(path: Path, plan: Plan) -> dict[str, Stored]:
    tensors: dict[Weight, Stored] = {
        each: PlanTensor(each.shape, each.dtype, _loader(each, values), True, weight=each, values=values)
        for each in plan.weights
        if isinstance(values := plan.values.get(each.name), ArrayValues)
    }
    if not tensors:
        raise InputError(f"{path} is a stripped plan: it holds no weights")
    by_source = {weight.source: stored for weight, stored in tensors.items()}
    return by_source | {weight.name: stored for weight, stored in tensors.items()}


def _loader(weight: Weight, values: ArrayValues) -> Callable[[], Array]:
    return cache(partial(whole, weight, values)) if weight.quantization else values.load


def _open_folder(folder: Path) -> Mapping[str, Stored]:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise file_error("read", folder, error) from None
    # Hugging Face's two usual names come first, in the order that it tries them.
    usual = [name for name in ("model.safetensors", "model.safetensors.index.json") if name in names][:1]
    indexes, files, archives, pickles = (
        [name for name in names if name.endswith(suffix)]
        for suffix in (".safetensors.index.json", ".safetensors", ".npz", _PICKLE_SUFFIXES)
    )
    if files and not (usual or indexes):
        return _merge(folder, files)
    if choices := usual or indexes or archives:
        if len(choices) > 1:
            raise InputError(f"{folder} holds several checkpoints; name one of {', '.join(choices)}")
        return open_checkpoint(folder / choices[0])
    if pickles:
        raise _pickle_error(folder / pickles[0])
    deeper = [*folder.glob("snapshots/*/*.safetensors"), *folder.glob("*/*.safetensors")]
    hint = f"; did you mean {min(deeper).parent}?" if deeper else ""
    raise InputError(f"{folder} holds no .safetensors or .npz file{hint}")


def _merge(folder: Path, files: list[str]) -> dict[str, Stored]:
    """Shards that came without their index."""
    tensors: dict[str, Stored] = {}
    for file in files:
        if numbered := _NUMBERED.fullmatch(file):
            numbers = range(1, int(numbered[4]) + 1)
            for name in (f"{numbered[1]}{number:0{len(numbered[2])}}{numbered[3]}" for number in numbers):
                if name not in files:
                    raise InputError(f"the shard {folder / name} is missing; download it")
        shard = open_tensors(folder / file)
        if repeated := tensors.keys() & shard.keys():
            raise InputError(f"{folder} holds '{min(repeated)}' both in {file} and in another file; name one")
        tensors |= shard
    return tensors


@dataclass(frozen=True)
class _Index:
    weight_map: Mapping[str, str]


class _Shards(Mapping[str, Stored]):
    """A shard is opened when a tensor in it is wanted, so that one layer needs only its own shards."""

    def __init__(self, index: Path, content: bytes) -> None:
        try:
            self._files = from_data(_Index, json.loads(content)).weight_map
        except (InputError, ValueError, RecursionError) as error:
            raise InputError(
                f"{index} is not an index of shards ({error}); give the model's folder"
            ) from None
        self._index = index
        self._opened: dict[str, Mapping[str, Stored]] = {}
        for file in sorted(set(self._files.values())):
            # Judged by the name alone: in the hub's cache every shard is a link out of its folder.
            if file.startswith("/") or ".." in PurePosixPath(file).parts or not file.isprintable():
                raise InputError(f"{index} names {file!r}, which is outside its folder")
            if file.endswith(_PICKLE_SUFFIXES):
                raise _pickle_error(index.parent / file)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Stored:
        file = self._files[name]
        path = self._index.parent / file
        if file not in self._opened:
            if not os.path.exists(path):
                raise InputError(f"the shard {path}, which holds '{name}', is missing; download it")
            self._opened[file] = open_tensors(path)
        if name not in self._opened[file]:
            raise InputError(f"{self._index} puts '{name}' in {file}, which lacks it; download both again")
        return self._opened[file][name]
