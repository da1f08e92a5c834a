"""For the commands that write or fill a plan: where it may go, and what they say of its quantised weights."""

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.base.tensors import INDEX
from kimectl.cli.outputs import check_output
from kimectl.plan.file import check_replaceable
from kimectl.plan.model import Plan
from kimectl.tensorio.values import quantization_error

_OTHER_SUFFIXES = (".yaml", ".yml", ".cu", ".cuh", ".ptx", ".cubin", ".npz", ".json", ".lock", ".onnx")


def check_plan_output(output: Path, weights: str | None, inputs: Iterable[Path] = ()) -> None:
    check_output(output, [*inputs, *checkpoint_files(weights)])
    if output.suffix.lower() in _OTHER_SUFFIXES:
        raise InputError(
            f"cannot write {output}: a plan is not a {output.suffix} file; end its name in .kime"
        )
    check_replaceable(output)


def checkpoint_files(weights: str | None) -> list[Path]:
    """A folder or an index stands for the shards in it or beside it."""
    if not weights:
        return []
    path = Path(weights)
    if os.path.isdir(path) or path.suffix == ".json":
        folder = path if os.path.isdir(path) else path.parent
        return [path, *folder.glob("*.safetensors"), *folder.glob("*.json")]
    return [path]


def quantization_lines(plan: Plan, names: Container[str]) -> list[str]:
    """One for each quantised weight among `names`, which all have values. A block's rounds share one."""
    kinds: dict[str, list[float | None]] = {}
    for weight in plan.weights:
        if weight.quantization and weight.name in names:
            kind = f"{re.sub(r'(?<=[.])[0-9]+(?=[.])', INDEX, weight.name)}: {weight.quantization}"
            kinds.setdefault(kind, []).append(quantization_error(plan.values[weight.name]))
    lines = []
    for kind, errors in kinds.items():
        known = [error for error in errors if error is not None]
        loss = "unknown" if known != errors else f"{'up to ' if errors[1:] else ''}{max(known):.2%}"
        lines.append(f"  {kind}, quantisation error {loss}")
    return lines
