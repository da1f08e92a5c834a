"""Checking an output file before the work that fills it starts."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from kimectl.errors import InputError
from kimectl.files import file_error

_INPUT_SUFFIXES = (".kime", ".yaml", ".yml", ".lock", ".safetensors", ".npz", ".cu", ".cuh", ".ptx")


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    target = Path(os.path.realpath(output))
    for path in inputs:
        if Path(os.path.realpath(path)) == target:
            raise InputError(f"cannot write {output}: it is the input {path}; name another file with -o")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {output}: it is not a regular file")
        # Missing folders are made when the file is written.
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if folder.exists())).close()
    except OSError as error:
        raise file_error("write", output, error) from None


def check_reports(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuses, before any work, a report that could not be written or would overwrite another named file."""
    taken = [os.path.realpath(path) for path in (*inputs, *outputs)]
    for path in outputs:
        if taken.count(os.path.realpath(path)) > 1:
            raise InputError(f"{path} is named twice, and would be overwritten")
        # `--json` is a bare flag in other commands, and here would take the plan after it for its value.
        if path.suffix.lower() in _INPUT_SUFFIXES:
            raise InputError(
                f"cannot write {path}: a report is not a {path.suffix} file; give it a name of its own"
            )
        check_output(path, ())
