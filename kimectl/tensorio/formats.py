"""Telling what a file is, so that a wrong one is refused by its name."""

import os
from contextlib import AbstractContextManager
from enum import Enum
from pathlib import Path

from kimectl.base.errors import InputError, needing_packages
from kimectl.base.files import StrPath
from kimectl.tensorio.mapped import MappedFile


class Format(Enum):
    PLAN = "a plan"
    SAFETENSORS = "a safetensors checkpoint"
    NPZ = "a zip or .npz archive"
    NPY = "one unnamed NumPy array"
    JSON = "a JSON file"
    YAML = "a YAML spec"
    PICKLE = "a pickle checkpoint"
    ONNX = "an ONNX model"
    GGUF = "a GGUF file"
    ELF = "a cubin or another ELF file"
    HTML = "a web page (perhaps from a failed download)"
    UNKNOWN = "of an unknown format"


_MAGIC = {
    b"PK\x03\x04": Format.NPZ,
    b"PK\x05\x06": Format.NPZ,
    b"\x93NUMPY": Format.NPY,
    b"\x80": Format.PICKLE,
    b"GGUF": Format.GGUF,
    b"\x7fELF": Format.ELF,
    b"<": Format.HTML,
}
_SUFFIXES = {".json": Format.JSON, ".yaml": Format.YAML, ".yml": Format.YAML, ".onnx": Format.ONNX}


def is_onnx(path: StrPath) -> bool:
    """By its name, since protobuf has no mark of its own."""
    return os.fsdecode(path).lower().endswith(".onnx") and not os.path.isdir(path)


def needing_onnx() -> AbstractContextManager[None]:
    """Around the imports of the modules that read ONNX."""
    return needing_packages("reading an ONNX file", "'kimectl[onnx]'")


def identify(path: StrPath, data: MappedFile) -> Format:
    head = data.bytes_at(0, 256)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
        )
    # Either key will do, so that a plan with a damaged byte here is still called a plan.
    if b'"kimectl_format"' in head or b'"kimectl_checksum"' in head:
        return Format.PLAN
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if head.startswith(b"PK") and b"data.pkl" in head:
        return Format.PICKLE
    by_magic = (found for magic, found in _MAGIC.items() if head.startswith(magic))
    return next(by_magic, _SUFFIXES.get(Path(path).suffix.lower(), Format.UNKNOWN))
