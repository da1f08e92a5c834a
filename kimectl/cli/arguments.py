"""Arguments that several commands take: sizes, and a spec in place of a plan."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimectl.base.errors import InputError
from kimectl.cli.console import warn

if TYPE_CHECKING:
    from kimectl.plan.model import Plan
    from kimectl.spec.model import Spec

NoLock = Annotated[bool, typer.Option("--no-lock", help="Ignore the .lock file beside a spec.")]


def is_model(path: Path) -> bool:
    """A model's folder, or an ONNX file."""
    return path.suffix.lower() == ".onnx" or os.path.isdir(path)


def is_spec(path: Path) -> bool:
    """Or a model, which stands for its spec."""
    return path.suffix.lower() in (".yaml", ".yml") or is_model(path)


def read_spec(path: Path) -> "Spec":
    from kimectl.build.sources import read_source

    return read_source(path, warn).spec


def compile_stripped(spec: Path, arch: str | None, no_lock: bool) -> "Plan":
    from kimectl.build.builder import Builder
    from kimectl.build.sources import read_source

    source = read_source(spec, warn, lock=False if no_lock else None)
    with Builder(warn, arch=arch) as builder:
        return source.build(builder)


def parse_sizes(words: Iterable[str]) -> dict[str, int]:
    """The run-time sizes in `--set DIM=V` options."""
    sizes = {}
    for word in words:
        if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,10})\s*", word)):
            raise InputError(f"--set {word}: expected a dim and one size, such as tokens=16")
        sizes[match[1]] = int(match[2])
    return sizes


def parse_product(word: str) -> tuple[int, int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,10})[xX×,]([0-9]{1,10})[xX×,]([0-9]{1,10})\s*", word)):
        raise InputError(f"--gemm {word}: expected MxNxK, such as 16x4096x4096")
    return int(match[1]), int(match[2]), int(match[3])
