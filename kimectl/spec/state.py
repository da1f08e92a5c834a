"""Tensors that last between calls: the dims that are sized at load, and the versions that lines write."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape
from kimectl.base.tensors import PLACEHOLDER
from kimectl.ir import ops
from kimectl.ir.graph import Definition
from kimectl.ir.node import Node, tensor
from kimectl.spec.declarations import Dims
from kimectl.spec.entry import Entry

_AS_CACHE = re.compile(r"\bcache\s*=\s*\w+(?=\s*[,)])")
_WORD = re.compile(r"\w+\b(?!\s*=(?!=))")  # but not a keyword


def with_load_dims(fields: Mapping[str, Entry], dims: Dims) -> Dims:
    """A fixed dim is sized at load if it is only the first axis of state that lines use only as `cache=`."""
    firsts = first_axes(fields)
    if not firsts:
        return dims
    sections = (entry for key, entry in fields.items() if key not in ("name", "outputs", "ops"))
    words = {word for entry in sections for word in _words(entry, firsts)}
    in_lines = set(_words(fields["ops"], firsts))
    in_lines |= set(_line_names(fields["ops"]))
    words |= in_lines - fields["inputs"].mapping().keys()  # an input hides a dim of its name
    words |= {dim for name, dim in firsts.values() if name in in_lines}
    axes = (dim for _, dim in firsts.values())
    loaded = {dim: dims.fixed[dim] for dim in axes if dims.fixed.get(dim) and dim not in words}
    fixed = {name: size for name, size in dims.fixed.items() if name not in loaded}
    return Dims(fixed, dims.bucketed, {**dims.names, **{dim: dim for dim in loaded}}, loaded)


def first_axes(fields: Mapping[str, Entry]) -> dict[int, tuple[str, str]]:
    """Of a spec's or a block's state, those that are names. By each entry's id, its tensor and that name."""
    found = {}
    for name, entry in fields["state"].mapping().items() if "state" in fields else ():
        shape = entry.value.get("shape", entry) if isinstance(entry.value, dict) else entry
        for axis in shape.value[:1] if isinstance(shape.value, list) else ():
            if (dim := str(axis.value).strip()).isidentifier():
                found[id(axis)] = name, dim
    for entry in fields["ops"].mapping().values() if "ops" in fields else ():
        if isinstance(entry.value, dict):
            found |= first_axes(entry.value)
    return found


def _line_names(section: Entry) -> Iterator[str]:
    for name, entry in section.mapping().items():
        inner = entry.value.get("ops") if isinstance(entry.value, dict) else None
        yield from _line_names(inner) if inner else _WORD.findall(name)


def _words(entry: Entry, skipped: Collection[int]) -> Iterator[str]:
    if isinstance(entry.value, dict | list):
        for each in entry.value.values() if isinstance(entry.value, dict) else entry.value:
            yield from _words(each, skipped)
    elif entry.key == "from":
        yield from map(str.strip, PLACEHOLDER.findall(str(entry.value)))
    elif id(entry) not in skipped:
        yield from _WORD.findall(_AS_CACHE.sub("", str(entry.value)))


@dataclass
class Versions:
    """The second update of `cache` writes `cache@2`, which the name then stands for in `tensors`."""

    tensors: dict[str, Node]
    counts: Counter[str] = field(default_factory=Counter)

    def update(self, name: str, value: Node, place: str) -> Definition:
        state = self.tensors[name].operand
        if value.shape != state.shape:
            raise InputError(
                f"the state '{name}' is {format_shape(state.shape)}, but its line gives "
                f"{format_shape(value.shape)}"
            )
        self.counts[name] += 1
        version = replace(state, buffer=f"{name}@{self.counts[name]}", updates=name)
        self.tensors[name] = tensor(version)
        return Definition((version,), (value,), version.buffer, place)

    def split_appends(self, value: Node, place: str) -> tuple[list[Definition], Node]:
        """A definition for each append inside `value`, and `value` over the versions that those write."""
        found: dict[Node, Definition] = {}

        def hoisted(node: Node) -> Node:
            if node.op is not ops.APPEND:
                return node
            if node not in found:
                name = node.args[0].operand.memory
                if self.tensors[name] != node.args[0]:
                    raise InputError(f"the line appends to '{name}' twice; give each attention a line")
                found[node] = self.update(name, node, place)
            return tensor(found[node].output)

        value = value.rewrite(hoisted) if any(each.role == "state" for each in value.operands) else value
        return list(found.values()), value
