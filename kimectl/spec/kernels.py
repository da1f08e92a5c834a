"""The entries of `kernels:`."""

import ast
import itertools
import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError, suggest
from kimectl.base.sizes import (
    Shape,
    Size,
    canonical,
    combine,
    evaluate,
    is_never_negative,
    names_in,
    product,
    substitute,
)
from kimectl.ir import ops
from kimectl.ir.ops.python import PythonReference
from kimectl.spec import limits
from kimectl.spec.arithmetic import Names, read_integer, read_size
from kimectl.spec.declarations import Dims, check_usable
from kimectl.spec.entry import Entry
from kimectl.spec.expression import check_line
from kimectl.spec.kernel_options import read_options, read_types
from kimectl.spec.kernel_tensors import CodeSource, read_declaration
from kimectl.spec.model import NULL, KernelArgument, KernelMap, KernelScratch, UserKernel
from kimectl.spec.scope import KernelDeclaration, Scope
from kimectl.spec.syntax import parse_expression, quote

REQUIRED_KEYS = ("source", "function", "inputs", "arguments", "grid", "block", "reference")
KERNEL_KEYS = (
    *REQUIRED_KEYS,
    *("output", "outputs", "scratch", "cluster", "shared"),
    *("defines", "types", "tune", "constraints", "options"),
)
MAP_KEYS = ("map", "box", "swizzle", "shape")
SCRATCH_KEYS = ("shape", "dtype", "zeroed")
_NARROW = {
    "bool": (0, 1),
    "i8": (-128, 127),
    "u8": (0, 255),
    "i16": (-(2**15), 2**15 - 1),
    "u16": (0, 2**16 - 1),
}
_INTEGERS = {
    **_NARROW,
    "i32": (-(2**31), 2**31 - 1),
    "u32": (0, 2**32 - 1),
    "i64": (-(2**63), 2**63 - 1),
    "u64": (0, 2**64 - 1),
}
SCALAR_TYPES = (*_INTEGERS, "f32", "f64")
# NVRTC pastes an instance's name into the source, so it holds nothing that could end an expression.
# Parameters pick one of several overloads, and such a name is only looked up.
_FUNCTION = re.compile(r"[A-Za-z_][\w:]*(<[\w:<>, *+-]*>)? *(\([\w:<>, *&()\[\]-]*\))?", re.ASCII)


def read_kernel(
    entry: Entry, dims: Dims, dtype: DType, folder: Path, code: CodeSource
) -> tuple[UserKernel, KernelDeclaration]:
    # A kernel hides any other function of its name, so that a new built-in one breaks no spec.
    if (known := ops.OPS.get(check_usable(entry, entry.key))) is ops.CAST or isinstance(known, ops.Product):
        raise entry.error(f"'{entry.key}' is a built-in function; give the kernel another name")
    fields = entry.fields(KERNEL_KEYS, REQUIRED_KEYS)
    signature = read_declaration(entry.key, fields, dims, dtype, code)
    defines, tune = _macros(fields["defines"], fields["tune"], dims)
    names: Names = {**dims.names, **defines, **{name: name for name in tune}}
    function = fields["function"].text("a function's name")
    if not _FUNCTION.fullmatch(function):
        raise fields["function"].expected("a C++ name such as `norm`, `norm<8>` or `norm(float*, int)`")
    pointers, scratch = [*signature.outputs, *signature.inputs], []
    fields["scratch"].check_count(len(fields["scratch"].named()), limits.KERNEL_OUTPUTS)
    for name, item in fields["scratch"].mapping().items():
        if name in pointers:
            raise item.error(f"'{name}' is already the name of an input or an output")
        scratch.append(_scratch(item, names, tune, dims, dtype))
        pointers.append(name)
    arguments = tuple(_argument(item, pointers, names) for item in fields["arguments"].items())
    _check_passed(fields["arguments"], {each.tensor for each in arguments}, signature, scratch)
    types = read_types(fields["types"], pointers, {*defines, *tune})
    kernel = UserKernel(
        name=entry.key,
        source=folder / _source(fields["source"]),
        function=function,
        inputs=tuple(signature.inputs),
        arguments=arguments,
        grid=_triple(fields["grid"], names),
        block=_triple(fields["block"], names),
        cluster=_triple(fields["cluster"], names),
        shared_bytes=0 if fields["shared"].value is None else _size(fields["shared"], names, 0, limits.SIZE),
        defines=defines,
        tune=tune,
        constraints=tuple(_constraint(item, names) for item in fields["constraints"].items()),
        place=entry.place,
        scratch=tuple(scratch),
        types=types,
        options=read_options(fields["options"], names, tune, {*defines, *tune, *types}, folder),
    )
    return kernel, signature


def _check_passed(
    entry: Entry, passed: Collection[str], signature: KernelDeclaration, scratch: Collection[KernelScratch]
) -> None:
    """An output in place may be passed by either of its names."""
    for name, output in signature.outputs.items():
        if name not in passed and not (output.in_place and output.like in passed):
            word = output.like if output.in_place else name
            raise entry.error(f"the arguments must include `{word}`, the kernel's output")
    if unused := [each.name for each in scratch if each.name not in passed]:
        raise entry.error(f"the arguments must include `{unused[0]}`, the kernel's scratch")


def _source(entry: Entry) -> str:
    source = entry.label("a path")
    if Path(source).suffix.lower() not in (".cu", ".ptx"):
        raise entry.expected("the path of a .cu or .ptx file")
    return source


def stored_kernel(entry: Entry, declaration: KernelDeclaration, folder: Path) -> dict[str, Any]:
    """As a plan records it. Of an absolute path that is the name alone: the rest describes one machine."""

    def stored(path: Entry) -> str:
        text = path.label("a path")
        return (folder / text).name or "." if os.path.isabs(text) else text

    fields, plain = entry.mapping(), entry.plain()
    plain["source"] = stored(fields["source"])
    if "options" in fields and (folders := fields["options"].mapping().get("include_dirs")):
        plain["options"]["include_dirs"] = list(map(stored, folders.items()))
    if isinstance(declaration.reference, PythonReference):
        plain["reference"] = declaration.reference.digest
    return dict(plain)


def _scratch(
    entry: Entry, names: Names, tune: Mapping[str, tuple[int, ...]], dims: Dims, dtype: DType
) -> KernelScratch:
    """Its memory is laid out before any candidate is chosen, so it holds the largest."""
    is_bare = isinstance(entry.value, list)
    fields = (replace(entry, value={"shape": entry}) if is_bare else entry).fields(SCRATCH_KEYS, ["shape"])
    shape, dtype = _shape(fields["shape"], names), fields["dtype"].dtype(default=dtype)
    size = product((*shape, dtype.bytes))
    used = [name for name in tune if name in names_in(size)]
    if (count := math.prod(len(tune[name]) for name in used)) > limits.SCRATCH_SIZES:
        raise entry.error(
            f"tuning gives '{entry.key}' {count} sizes, past the limit of {limits.SCRATCH_SIZES}"
        )
    with entry.blamed():
        settings = (
            dict(zip(used, each, strict=True)) for each in itertools.product(*map(tune.__getitem__, used))
        )
        sizes = list(dict.fromkeys(canonical(substitute(size, each)) for each in settings))
        if not all(map(is_never_negative, sizes)):
            raise InputError(f"the size of '{entry.key}' must not be negative, or fall as a dim grows")
        most = reduce(partial(combine, "max"), sizes)
        if not 0 < (needed := evaluate(most, dims.buckets[-1])) <= limits.SCRATCH_BYTES:
            raise InputError(f"'{entry.key}' has {needed} bytes; scratch has 1 to {limits.SCRATCH_BYTES}")
    return KernelScratch(entry.key, shape, dtype, most, fields["zeroed"].boolean())


def _shape(entry: Entry, names: Names) -> Shape:
    entry.check_count(len(entry.items()), limits.AXES)
    return tuple(_size(item, names, 1, limits.SIZE) for item in entry.items())


def _macros(fixed: Entry, tuned: Entry, dims: Dims) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    names = dict(dims.names)
    defines: dict[str, int] = {}
    for name, entry in fixed.named().items():
        value = read_integer(entry, names, *_INTEGERS["i64"])
        if names.setdefault(name, value) != value:
            raise entry.error(f"'{name}' is already a dim with another value")
        defines[name] = value
    tune: dict[str, tuple[int, ...]] = {}
    candidates = 1
    for name, entry in tuned.named().items():
        if name in names:
            raise entry.error(f"'{name}' is already a dim or a define")
        if not entry.items():
            raise entry.error(f"'{name}' lists no values to try")
        candidates *= len(entry.items())
        if candidates > limits.CANDIDATES:
            raise entry.error(f"`tune` makes {candidates} candidates, past the limit of {limits.CANDIDATES}")
        tune[name] = tuple(
            dict.fromkeys(read_integer(item, names, *_INTEGERS["i64"]) for item in entry.items())
        )
    return defines, tune


def _size(entry: Entry, names: Names, low: int, high: int) -> Size:
    """A size, held to its range if it is known already."""
    size = read_size(entry, names)
    return read_integer(entry, names, low, high) if isinstance(size, int) else size


def _triple(entry: Entry, names: Names) -> tuple[Size, Size, Size]:
    if entry.value is not None and not 1 <= len(entry.items()) <= 3:
        raise entry.error(f"`{entry.key}` takes 1 to 3 sizes, but has {len(entry.items())}")
    x, y, z, *_ = *(_size(item, names, 1, limits.SIZE) for item in entry.items()), 1, 1, 1
    return x, y, z


def _constraint(entry: Entry, names: Names) -> Size:
    if (size := read_size(entry, names)) == 0:
        raise entry.error(f"the constraint {quote(str(entry.value))} is false for these dims")
    return size


def _tensor_argument(entry: Entry, pointers: Collection[str], names: Names) -> KernelArgument:
    is_map = "map" in entry.mapping()
    fields = entry.fields(MAP_KEYS, ("map", "box")) if is_map else entry.fields(["raw"], ["raw"])
    if (name := fields["map" if is_map else "raw"].text("a tensor's name")) not in pointers:
        raise entry.error(f"the kernel has no tensor '{name}'{suggest(name, pointers)}")
    if not is_map:
        return KernelArgument(tensor=name, raw=True)
    swizzle = 0 if fields["swizzle"].value is None else read_size(fields["swizzle"], names)
    shape = None if fields["shape"].value is None else _shape(fields["shape"], names)
    return KernelArgument(
        tensor=name, map=KernelMap(_shape(fields["box"], names), swizzle, shape, entry.place)
    )


def _argument(entry: Entry, pointers: Collection[str], names: Names) -> KernelArgument:
    ctype = "i32"
    if entry.value is None or (entry.value == "nullptr" and "nullptr" not in {*pointers, *names}):
        return NULL
    if isinstance(entry.value, dict):
        if not entry.value.keys().isdisjoint(("raw", *MAP_KEYS)):
            entry.fields(("raw", *MAP_KEYS), required=() if "raw" in entry.value else ["map"])
            return _tensor_argument(entry, pointers, names)
        if len(entry.value) != 1:
            raise entry.error("a scalar argument has one type and its value, such as {f32: 1e-5}")
        entry.fields(SCALAR_TYPES, required=())
        [(ctype, entry)] = entry.value.items()
    else:
        word = entry.text("a tensor's name or a scalar")
        if word in pointers:
            return KernelArgument(tensor=word)
        if word.isidentifier() and word not in names:
            raise entry.error(f"unknown argument '{word}'{suggest(word, [*pointers, *names])}")
        if re.search(r"\.|\de-", word):
            raise entry.error(f"give the argument {quote(word)} its type, such as {{f32: 1e-5}}")
    if ctype in _NARROW:
        is_word = ctype == "bool" and str(entry.value).lower() in ("true", "false")
        number = int(entry.boolean()) if is_word else read_integer(entry, names, *_NARROW[ctype])
        return KernelArgument(ctype="u8" if ctype == "bool" else ctype, value=number)
    value = _size(entry, names, *_INTEGERS[ctype]) if ctype in _INTEGERS else _real(entry, names, ctype)
    return KernelArgument(ctype=ctype, value=value)


def _real(entry: Entry, names: Names, ctype: str) -> Size | float:
    """A constant, or else an integer size that is converted at each launch."""
    numbers = {name: value for name, value in names.items() if isinstance(value, int)}
    text = entry.text("a number")
    with entry.blamed():
        tree = parse_expression(text)
    if any(isinstance(node, ast.Name) and isinstance(names.get(node.id), str) for node in ast.walk(tree)):
        return read_size(entry, names)
    with entry.blamed():
        number, _ = check_line(tree, Scope({}, numbers), DType.F64)
    if number.op is not ops.NUMBER or DType(ctype).largest < abs(number.value) < math.inf:
        raise entry.expected(f"a number that fits {ctype}")
    return number.value
