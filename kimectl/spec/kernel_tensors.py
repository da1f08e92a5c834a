"""A user's kernel as lines see it: its inputs, its outputs and its reference."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError, suggest
from kimectl.base.files import read_file
from kimectl.base.sizes import Size, evaluate
from kimectl.base.tensors import Tensor
from kimectl.ir.node import tensor
from kimectl.ir.operand import Operand
from kimectl.ir.ops.python import PythonCode, PythonReference
from kimectl.spec import limits
from kimectl.spec.arithmetic import read_size
from kimectl.spec.declarations import TENSOR_KEYS, Dims, check_usable, read_tensor
from kimectl.spec.entry import Entry
from kimectl.spec.expression import check_results
from kimectl.spec.scope import DeclaredOutput, KernelDeclaration, Scope
from kimectl.spec.syntax import parse_expression

# Where a Python reference's file is: in a folder, or else already read, by its digest.
CodeSource = Path | Mapping[str, PythonCode]

_DIGEST = re.compile(r"python:[0-9a-f]{16}")
_FUNCTION = re.compile(r"(.+\.py):(\w+)")


class MissingReference(InputError):
    """A spec names a Python file that is not there."""

    name = ""


def read_declaration(
    name: str, fields: Mapping[str, Entry], dims: Dims, dtype: DType, code: CodeSource
) -> KernelDeclaration:
    single, several, reference = fields["output"], fields["outputs"], fields["reference"]
    if (single.value is None) == (several.value is None):
        raise several.error(f"{name} needs either `output:` or `outputs:`")
    written = {"out": single} if several.value is None else several.named()
    if not written:
        raise several.error("`outputs` is empty")
    several.check_count(len(written), limits.KERNEL_OUTPUTS)
    inputs, bounds = _inputs(fields["inputs"], written, dims, dtype)
    outputs: dict[str, DeclaredOutput] = {}
    for key, entry in written.items():
        output = _output(entry, inputs, dims, dtype)
        if output.in_place and any(each.in_place and each.like == output.like for each in outputs.values()):
            raise entry.error(f"two outputs cannot both take the place of '{output.like}'")
        outputs[check_usable(entry, key)] = output
    declaration = KernelDeclaration(name, inputs, outputs, {}, reference.place, bounds)
    if python := _python(reference, code):
        return replace(declaration, reference=replace(python, kernel=name, outputs=tuple(outputs)))
    if isinstance(reference.value, dict):
        reference.fields(list(outputs), required=list(outputs))
    elif len(outputs) > 1:
        raise reference.expected(f"an expression for each of {', '.join(outputs)}, or FILE.py:NAME")
    texts = reference.value if isinstance(reference.value, dict) else dict.fromkeys(outputs, reference)
    trees = {}
    for key, entry in texts.items():
        text = entry.text("an expression")
        if re.search(r"\.py\b", text):
            raise entry.error("write `reference: FILE.py:NAME`, with one function for all the outputs")
        with entry.blamed():
            trees[key] = parse_expression(text)
    declaration = replace(declaration, reference=trees)
    if isinstance(fields["inputs"].value, dict):
        nodes = (tensor(Operand(key, each.shape, each.dtype)) for key, each in inputs.items() if each)
        with reference.blamed():
            check_results(declaration, tuple(nodes), Scope({}, dims.fixed, buckets=dims.buckets))
    return declaration


def _inputs(
    section: Entry, outputs: Collection[str], dims: Dims, dtype: DType
) -> tuple[dict[str, Tensor | None], dict[str, Size]]:
    """Each with its declaration if it has one, and the bounds of those that are indices."""
    shaped = isinstance(section.value, dict)
    inputs: dict[str, Tensor | None] = {}
    bounds: dict[str, Size] = {}
    items = list(section.mapping().values()) if shaped else section.items()
    section.check_count(len(items), limits.NAMES)
    for item in items:
        name = check_usable(item, item.key if shaped else item.text("a name"))
        if name in outputs or name in inputs:
            raise item.error(f"'{name}' is already the name of the kernel's output or of another input")
        inputs[name] = declared = read_tensor(item, dims, dtype, "below") if shaped else None
        if declared and isinstance(item.value, dict) and (below := item.value.get("below")):
            bounds[name] = read_size(below, dims.names)
            if declared.dtype.is_float or any(evaluate(bounds[name], each) < 1 for each in dims.buckets):
                raise below.error("`below` is a positive size, for an input of integers")
    return inputs, bounds


def _output(entry: Entry, inputs: Mapping[str, Tensor | None], dims: Dims, dtype: DType) -> DeclaredOutput:
    if isinstance(entry.value, dict):
        entry.fields((*TENSOR_KEYS, "like", "in_place"), required=())
    given = entry.value if isinstance(entry.value, dict) else {}
    if not (model := given.get("in_place") or given.get("like")):
        declared = read_tensor(entry, dims, dtype)
        return DeclaredOutput(declared.shape, declared.dtype)
    if (name := model.text("an input's name")) not in inputs:
        raise model.error(f"{model.key}: the kernel has no input '{name}'{suggest(name, inputs)}")
    in_place = "in_place" in given
    if in_place and len(given) > 1:
        raise entry.error(f"an output in place has the shape and dtype of '{name}', and takes no other key")
    like = inputs[name]
    shape = read_tensor(entry, dims, dtype, "like").shape if "shape" in given else None
    own = given["dtype"].dtype(default=dtype) if "dtype" in given else like.dtype if like else None
    return DeclaredOutput(shape, own, name, in_place)


def _python(entry: Entry, source: CodeSource) -> PythonReference | None:
    """The file is read, and not run. A stored spec never leads to a file, whatever it says."""
    text = entry.value.strip() if isinstance(entry.value, str) else ""
    if _DIGEST.fullmatch(text):
        return PythonReference(text, code=None if isinstance(source, Path) else source.get(text))
    if not (named := _FUNCTION.fullmatch(text)):
        return None
    if not isinstance(source, Path):
        return PythonReference(_digest(text.encode(errors="replace")))
    entry.label("FILE.py:NAME")
    path, function = source / named[1], named[2]
    if not os.path.exists(path):
        error = MissingReference(f"{entry.place}: cannot read {path}: there is no such file")
        error.name = path.name
        raise error
    with entry.blamed():
        content = read_file(path, limits.BYTES, "a reference").replace(b"\r\n", b"\n")
    return PythonReference(
        _digest(function.encode() + b":" + content), code=PythonCode(str(path), content, function)
    )


def _digest(content: bytes) -> str:
    return f"python:{hashlib.sha256(content).hexdigest()[:16]}"
