"""A document of plain data, checked into a Spec."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError, suggest
from kimectl.base.tensors import Tensor
from kimectl.ir import ops
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.ir.ops.python import PythonReference
from kimectl.spec import limits
from kimectl.spec.arithmetic import with_choices_made
from kimectl.spec.blocks import Unrolled, is_block, line_names, unroll
from kimectl.spec.declarations import (
    check_rows,
    check_usable,
    read_constant,
    read_dims,
    read_input,
    read_state,
    read_weight,
    stored_dims,
)
from kimectl.spec.entry import Entry, read_entries
from kimectl.spec.expression import check_line, count_terms
from kimectl.spec.integers import IntegerLines
from kimectl.spec.kernel_tensors import CodeSource
from kimectl.spec.kernels import read_kernel, stored_kernel
from kimectl.spec.model import Document, Spec
from kimectl.spec.names import with_outer_names
from kimectl.spec.ranges import check_ranges
from kimectl.spec.rows import device_sizes_fault, gains_from_device_sizes
from kimectl.spec.scope import Scope
from kimectl.spec.state import Versions, first_axes, with_load_dims
from kimectl.spec.syntax import parse_expression
from kimectl.spec.ties import find_ties, stored_weights

SWITCHES = ("batch_invariant", "cublaslt", "device_sizes")
SPEC_KEYS = (
    "name",
    "dtype",
    "dims",
    "ranges",
    "inputs",
    "weights",
    "constants",
    "state",
    "kernels",
    "ops",
    "outputs",
    "names",
    *SWITCHES,
)
REQUIRED_KEYS = ("dtype", "inputs", "ops")


def check_spec(document: Mapping[str, Any], origin: str, folder: Path | None = None) -> Spec:
    """A document as a plan stores it. `origin` names it in messages, and kernels' sources are in `folder`.

    It has its Python references only if it is the very document of a spec that this process read.
    """
    code = document.code if isinstance(document, Document) else {}
    return _spec(read_entries(document, origin), origin, folder or Path(), code, is_stored=True)


def check_entries(root: Entry, origin: str, folder: Path) -> Spec:
    """A spec that is to be compiled, so its plan must be one that can be read back."""
    spec = _spec(root, origin, folder, folder, is_stored=False)
    lines, buckets = len(spec.lines), len(spec.buckets)
    if lines * buckets > limits.LINES_BY_BUCKETS:
        raise root.mapping()["ops"].error(
            f"{lines:,} lines in {buckets} buckets make {lines * buckets:,} launches, past the limit of "
            f"{limits.LINES_BY_BUCKETS:,} for one plan; use fewer buckets, or split the spec"
        )
    read_entries(spec.document, origin)  # with its defaults filled in, it may pass a limit that the file kept
    return spec


def _spec(root: Entry, origin: str, folder: Path, code: CodeSource, *, is_stored: bool) -> Spec:
    fields = root.fields(SPEC_KEYS, REQUIRED_KEYS)
    name = _name(fields["name"], origin)
    dtype = fields["dtype"].dtype(default=DType.F32)
    dims = with_load_dims(fields, read_dims(fields["dims"]))
    in_range = check_ranges(fields["ranges"], dims)
    _check_names(fields)
    given = dict(read_input(entry, dims, dtype) for entry in fields["inputs"].mapping().values())
    inputs = tuple(given)
    unrolled = unroll(fields, dims)
    written = [read_weight(each.entry, each.dims, dtype) for each in unrolled.weights]
    ties = find_ties(written, [each.entry for each in unrolled.weights], by_source=not is_stored)
    weights = stored_weights(written, ties)
    for dim in dims.bucketed:
        if not any(dim in each.shape for each in inputs):
            raise (
                fields["dims"]
                .mapping()[dim]
                .error(f"the bucketed dim '{dim}' is in no input's shape, so no call could give its size")
            )
    entries = fields["kernels"].named()
    kernels = {key: read_kernel(entry, dims, dtype, folder, code) for key, entry in entries.items()}
    signatures = {key: signature for key, (_, signature) in kernels.items()}
    declared = {each.name: node for each, node in given.items()}
    held = tuple(
        Operand(each.name, each.shape, each.dtype, "weight", quantization=each.coding) for each in weights
    )
    declared |= {each.buffer: tensor(each) for each in held}
    for weight in written:
        if first := ties.get(weight.name):
            node = declared[first.name]
            declared[weight.name] = node if weight.transpose == first.transpose else ops.transposed(node)
    declared |= {key: read_constant(entry) for key, entry in fields["constants"].mapping().items()}
    state = tuple(read_state(each.entry, each.dims, dtype) for each in unrolled.state.values())
    lasting = tuple(Operand(each.name, each.shape, each.dtype, "state") for each in state)
    declared |= {each.buffer: tensor(each) for each in lasting}
    own_lines = [
        key for entry in fields["ops"].mapping().values() if not is_block(entry) for key in line_names(entry)
    ]
    scope = Scope(declared, dims.fixed, signatures, own_lines, dims.buckets)
    rounds = not is_stored and dtype.is_float and dtype is not DType.F64
    wanted = _wanted(fields, unrolled)
    texts = [str(each.entry.value) for each in unrolled.lines]
    integers = IntegerLines(scope, list(dict.fromkeys(texts)), wanted) if rounds else None
    lines = tuple(_lines(unrolled, declared, scope, dtype, integers))
    outputs = _outputs(wanted, lines)
    graph = Graph(
        tuple(node.operands[0] for node in given.values()),
        held,
        lines,
        tuple(each.name for each in outputs),
        lasting,
    )
    batch_invariant = fields["batch_invariant"].boolean()
    cublaslt, whole_model = fields["cublaslt"].boolean(), fields["device_sizes"].boolean()

    document = {**root.plain(), "name": name, "dtype": str(dtype), "batch_invariant": batch_invariant}
    functions = [
        each.reference for each in signatures.values() if isinstance(each.reference, PythonReference)
    ]
    if runnable := {each.digest: each.code for each in functions if each.code}:
        document = Document(document, runnable)
    axes = (dim for _, dim in first_axes(fields).values())
    document["dims"] = stored_dims(fields["dims"], dims, fields["weights"], axes)
    for key in integers.found if integers else ():
        document["ops"][key] = f"cast({document['ops'][key].strip()}, i32)"
    for key, first in ((key, first) for key, first in ties.items() if key in fields["weights"].mapping()):
        declaration = document["weights"][key]
        as_mapping = declaration if isinstance(declaration, dict) else {"shape": declaration}
        document["weights"][key] = as_mapping | {"same_as": first.name}
    for key, entry in entries.items():
        document["kernels"][key] = stored_kernel(entry, signatures[key], folder)
    spec = Spec(
        name=name,
        dtype=dtype,
        dims=dims.bucketed,
        inputs=inputs,
        weights=weights,
        graph=graph,
        outputs=outputs,
        kernels={key: kernel for key, (kernel, _) in kernels.items()},
        batch_invariant=batch_invariant,
        document=document,
        cublaslt=cublaslt,
        device_sizes=whole_model,
        whole_model=whole_model,
        conditions=(*in_range, *scope.conditions.values()),
        state=state,
        state_dims=dims.loaded,
    )
    spec = with_outer_names(spec, fields["names"])
    if whole_model and (fault := device_sizes_fault(spec)):
        raise InputError(fault)
    if fields["device_sizes"].value is None and gains_from_device_sizes(spec):
        return replace(spec, device_sizes=True)
    return spec


def _name(entry: Entry, origin: str) -> str:
    if entry.value is None:
        stem = PurePath(origin).stem[: limits.NAME_CHARACTERS]
        return "".join(letter if letter.isprintable() else "_" for letter in stem).strip() or "spec"
    if len(name := entry.label("a name")) > limits.NAME_CHARACTERS:
        raise entry.error(f"the name passes the limit of {limits.NAME_CHARACTERS} characters")
    return name


def _check_names(fields: Mapping[str, Entry]) -> None:
    """All tensors and lines share one set of names, but a line may update a state tensor."""
    for section in ("inputs", "ops"):
        if not fields[section].mapping():
            raise fields[section].error(f"`{section}` is empty")
    fields["ops"].check_count(len(fields["ops"].mapping()), limits.LINES)
    taken: dict[str, str] = {}
    for section in ("inputs", "weights", "constants", "state", "ops"):
        for key, entry in fields[section].mapping().items():
            for name in filter(None, line_names(entry)) if section == "ops" else [check_usable(entry, key)]:
                is_update = section == "ops" and taken.get(name) == "state" and not is_block(entry)
                if name in taken and not is_update:
                    raise entry.error(f"the name '{name}' is already used under `{taken[name]}`")
                taken[name] = section


def _wanted(fields: Mapping[str, Entry], unrolled: Unrolled) -> dict[str, Entry]:
    """The outputs' names, each with its place."""
    section, last = fields["outputs"], [*fields["ops"].mapping().values()][-1]
    if section.value is None and is_block(last):
        raise last.error("the spec ends in a block; add a line such as `y: x` after it, for the output")
    names = [name for name in line_names(last) if name] if section.value is None else []
    wanted = dict.fromkeys([name for name in names if name not in unrolled.state] or names, last)
    for entry in section.items():
        if (name := entry.check_name(entry.text("a line's name"))) in wanted:
            raise entry.error(f"the output '{name}' is listed twice")
        if name in unrolled.carried:
            raise entry.error(
                f"a block replaces '{name}'; add a line such as `y: {name}` after it, and return that"
            )
        wanted[name] = entry
    for name, entry in wanted.items():
        if name in unrolled.state:
            raise entry.error(
                f"'{name}' is state; add a line such as `y: {name}` at the end, and return that"
            )
    if not wanted:
        raise section.error("`outputs` is empty; leave it out to return the last line")
    return wanted


def _lines(
    unrolled: Unrolled, tensors: dict[str, Node], outer: Scope, default: DType, integers: IntegerLines | None
) -> Iterator[Definition]:
    """`tensors` is the scope's, and gains each line."""
    terms, versions = 0, Versions(tensors)
    for placed in unrolled.lines:
        entry, name = placed.entry, placed.entry.key
        text = entry.text("an expression")
        with entry.blamed(f" (in {name})" if placed.is_repeated else ""):
            tree = with_choices_made(parse_expression(text), placed.dims.fixed)
            scope = replace(outer, tensors=_Renamed(tensors, placed.names), numbers=placed.dims.fixed)
            value, dtype = check_line(tree, scope, default, placed.is_repeated, len(placed.results))
            is_plain = not (placed.is_repeated or placed.results[0].updates or placed.results[1:])
            if integers and integers.is_i32(name, tree, scope, may_be=dtype is default and is_plain):
                value, dtype = check_line(
                    ast.Call(ast.Name("cast"), [tree, ast.Name("i32")], []), scope, default
                )
            terms += count_terms(value)
            appends, value = versions.split_appends(value, entry.place)
            values = [(value, dtype)]
            if value.call and len(placed.results) > 1:
                call = replace(value, call=replace(value.call, line=name))
                values = [(each, each.dtype) for each in map(call.result, range(len(placed.results)))]
                terms += sum(count_terms(each) for each, _ in values[1:])
        if terms > limits.SPEC_TERMS:
            raise entry.error(f"the lines together pass the limit of {limits.SPEC_TERMS} terms")
        if not value.operands and not any(isinstance(node.op, ops.Lookup) for node in value.walk()):
            raise entry.error(f"the line '{name}' uses no tensor; write a constant where it is used")
        for shape in dict.fromkeys(node.shape for each, _ in values for node in each.walk()):
            check_rows(entry, shape, placed.dims)
        yield from appends
        for result, (value, dtype) in zip(placed.results, values, strict=True):
            if result.updates:
                with entry.blamed(f" (in {name})" if placed.is_repeated else ""):
                    update = versions.update(result.updates, value, entry.place)
                yield update
            elif result.name:
                output = Operand(result.name, value.shape, dtype, "line")
                tensors[result.name] = tensor(output)
                yield Definition((output,), (value,), result.name, entry.place)


class _Renamed(Mapping[str, Node]):
    """The tensors by the names that a line has for them."""

    def __init__(self, tensors: Mapping[str, Node], names: Mapping[str, str]) -> None:
        self._tensors, self._names = tensors, names

    def __getitem__(self, name: str) -> Node:
        return self._tensors[self._names.get(name, name)]

    def __iter__(self) -> Iterator[str]:
        return (name for name in {**self._tensors, **self._names} if "." not in name)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _outputs(wanted: Mapping[str, Entry], lines: tuple[Definition, ...]) -> tuple[Tensor, ...]:
    known = {line.name: Tensor(line.name, line.output.shape, line.output.dtype) for line in lines}
    for name, entry in wanted.items():
        if name not in known:
            raise entry.error(f"the output '{name}' is not a line under `ops`{suggest(name, known)}")
    return tuple(known[name] for name in wanted)
