"""Checking where a plan is to be written."""

import os
from collections.abc import Iterable
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.cli.outputs import check_output
from kimectl.plan.file import check_replaceable

_OTHER_SUFFIXES = (".yaml", ".yml", ".cu", ".cuh", ".ptx", ".cubin", ".npz", ".json", ".lock")


def check_plan_output(output: Path, weights: str | None, inputs: Iterable[Path] = ()) -> None:
    check_output(output, [*inputs, *_checkpoint_files(weights)])
    if output.suffix.lower() in _OTHER_SUFFIXES:
        raise InputError(
            f"cannot write {output}: a plan is not a {output.suffix} file; end its name in .kime"
        )
    check_replaceable(output)


def _checkpoint_files(weights: str | None) -> list[Path]:
    """A folder or an index stands for the shards in it or beside it."""
    if not weights:
        return []
    path = Path(weights)
    if os.path.isdir(path) or path.suffix == ".json":
        folder = path if os.path.isdir(path) else path.parent
        return [path, *folder.glob("*.safetensors"), *folder.glob("*.json")]
    return [path]
