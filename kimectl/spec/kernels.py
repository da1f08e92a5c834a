"""The entries of `kernels:`."""

import ast
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from kimectl.base.dtypes import DType
from kimectl.base.errors import suggest
from kimectl.base.sizes import Size
from kimectl.base.tensors import Tensor
from kimectl.ir import ops
from kimectl.ir.node import tensor
from kimectl.ir.operand import Operand
from kimectl.spec import limits
from kimectl.spec.arithmetic import Names, read_integer, read_size
from kimectl.spec.declarations import Dims, check_usable, read_tensor
from kimectl.spec.entry import Entry
from kimectl.spec.expression import check_line, check_reference
from kimectl.spec.model import KernelArgument, UserKernel
from kimectl.spec.scope import KernelDeclaration, Scope
from kimectl.spec.syntax import parse_expression, quote

REQUIRED_KEYS = ("source", "function", "inputs", "output", "arguments", "grid", "block", "reference")
KERNEL_KEYS = (*REQUIRED_KEYS, "cluster", "shared", "defines", "tune", "constraints")
_INTEGERS = {
    "i32": (-(2**31), 2**31 - 1),
    "u32": (0, 2**32 - 1),
    "i64": (-(2**63), 2**63 - 1),
    "u64": (0, 2**64 - 1),
}
SCALAR_TYPES = (*_INTEGERS, "f32", "f64")
# NVRTC pastes an instance's name into the source, so it holds nothing that could end an expression.
# Parameters pick one of several overloads, and such a name is only looked up.
_FUNCTION = re.compile(r"[A-Za-z_][\w:]*(<[\w:<>, *+-]*>)? *(\([\w:<>, *&()\[\]-]*\))?", re.ASCII)


def read_kernel(entry: Entry, dims: Dims, dtype: DType, folder: Path) -> tuple[UserKernel, KernelDeclaration]:
    # A kernel hides any other function of its name, so that a new built-in one breaks no spec.
    if (known := ops.OPS.get(check_usable(entry, entry.key))) is ops.CAST or isinstance(known, ops.Product):
        raise entry.error(f"'{entry.key}' is a built-in function; give the kernel another name")
    fields = entry.fields(KERNEL_KEYS, REQUIRED_KEYS)
    signature = _signature(entry.key, fields, dims, dtype)
    defines, tune = _macros(fields["defines"], fields["tune"], dims)
    names: Names = {**dims.names, **defines, **{name: name for name in tune}}
    function = fields["function"].text("a function's name")
    if not _FUNCTION.fullmatch(function):
        raise fields["function"].expected("a C++ name such as `norm`, `norm<8>` or `norm(float*, int)`")
    arguments = tuple(_argument(item, signature, names) for item in fields["arguments"].items())
    if KernelArgument(tensor="out") not in arguments:
        raise fields["arguments"].error("the arguments must include `out`, the kernel's output")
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
    )
    return kernel, signature


def _source(entry: Entry) -> str:
    source = entry.label("a path")
    if Path(source).suffix.lower() not in (".cu", ".ptx"):
        raise entry.expected("the path of a .cu or .ptx file")
    return source


def relative_source(entry: Entry, folder: Path) -> str:
    """As a plan records it. Of an absolute path that is the name alone: the rest describes one machine."""
    source = _source(entry)
    return (folder / source).name if os.path.isabs(source) else source


def _signature(name: str, fields: Mapping[str, Entry], dims: Dims, dtype: DType) -> KernelDeclaration:
    section, reference = fields["inputs"], fields["reference"]
    shaped = isinstance(section.value, dict)
    inputs: dict[str, Tensor | None] = {}
    items = list(section.mapping().values()) if shaped else section.items()
    section.check_count(len(items), limits.NAMES)
    for item in items:
        parameter = check_usable(item, item.key if shaped else item.text("a name"))
        if parameter == "out" or parameter in inputs:
            raise item.error(f"'{parameter}' is already the name of the kernel's output or of another input")
        inputs[parameter] = read_tensor(item, dims, dtype) if shaped else None
    output = read_tensor(fields["output"], dims, dtype)
    text = reference.text("an expression")
    with reference.blamed():
        signature = KernelDeclaration(name, inputs, output, parse_expression(text), reference.place)
        if shaped:
            nodes = (tensor(Operand(name, each.shape, each.dtype)) for name, each in inputs.items() if each)
            check_reference(signature, tuple(nodes), Scope({}, dims.fixed, buckets=dims.buckets))
    return signature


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


def _argument(entry: Entry, signature: KernelDeclaration, names: Names) -> KernelArgument:
    ctype = "i32"
    if isinstance(entry.value, dict):
        if len(entry.value) != 1:
            raise entry.error("a scalar argument has one type and its value, such as {f32: 1e-5}")
        entry.fields(SCALAR_TYPES, required=())
        [(ctype, entry)] = entry.value.items()
    else:
        word, pointers = entry.text("a tensor's name or a scalar"), ["out", *signature.inputs]
        if word in pointers:
            return KernelArgument(tensor=word)
        if word.isidentifier() and word not in names:
            raise entry.error(f"unknown argument '{word}'{suggest(word, [*pointers, *names])}")
        if re.search(r"\.|\de-", word):
            raise entry.error(f"give the argument {quote(word)} its type, such as {{f32: 1e-5}}")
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
