"""Checking an output file before the work that fills it starts."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from kimectl.errors import InputError
from kimectl.files import file_error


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
