"""For the commands that write or fill a plan: where it may go, and what they say of its quantised weights."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.cli.outputs import check_output
from kimectl.plan.file import check_replaceable
from kimectl.plan.model import Plan
from kimectl.tensorio.values import quantization_error

_OTHER_SUFFIXES = (".yaml", ".yml", ".cu", ".cuh", ".ptx", ".cubin", ".npz", ".json", ".lock")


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
    """One for each quantised weight among `names`, which all have values."""
    lines = []
    for weight in plan.weights:
        if weight.quantization and weight.name in names:
            error = quantization_error(plan.values[weight.name])
            loss = "quantisation error unknown" if error is None else f"quantisation error {error:.2%}"
            lines.append(f"  {weight.name}: {weight.quantization}, {loss}")
    return lines
