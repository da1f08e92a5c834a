"""Where an ONNX graph reads the tensors that it stores, in an order that does not depend on any name."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from kimectl.tensorio.mapped import LazyTensor
from kimectl.tensorio.onnx_file import OnnxFile, subgraphs

SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(frozen=True, eq=False)
class Use:
    """A node's input that is a stored tensor, or a graph's output that is one."""

    node: ir.Node | None
    index: int
    aliases: tuple[ir.Value, ...]  # the value as it is read, then what each `Identity` took it from
    tensor: LazyTensor

    @property
    def source(self) -> ir.Value:
        return self.aliases[-1]

    @property
    def slot(self) -> tuple[str, int]:
        return self.node.op_type if self.node else "Output", self.index

    @property
    def scope(self) -> str:
        return scope_of(self.node) if self.node else ""


def scope_of(node: ir.Node) -> str:
    """The PyTorch module that a node came from, such as `layer1.0.conv1`, where its exporter says."""
    if listed := node.metadata_props.get(SCOPES):
        scope = "".join(re.findall(r"'([^']*)'", str(listed))[-2:-1])
    elif str(node.name).startswith("/"):
        # A container's child repeats the container's name, as in /layer1/layer1.0/conv1/Conv.
        parts = str(node.name).split("/")[1:-1]
        following = zip(parts, [*parts[1:], ""], strict=False)
        scope = ".".join(part for part, after in following if not after.startswith(f"{part}."))
    else:
        return ""
    return scope if len(scope) < 512 and re.fullmatch(r"\w+(\.\w+)*", scope, re.ASCII) else ""


def aliases_of(value: ir.Value) -> tuple[ir.Value, ...]:
    chain = [value]
    while (node := chain[-1].producer()) and (node.domain, node.op_type) == ("", "Identity"):
        if len(node.inputs) != 1 or node.inputs[0] is None:
            break
        chain.append(node.inputs[0])
    return tuple(chain)


def _read_by(node: ir.Node) -> Iterator[tuple[ir.Node | None, int, ir.Value | None]]:
    yield from ((node, index, value) for index, value in enumerate(node.inputs))
    for graph in subgraphs(node):
        yield from ((None, index, value) for index, value in enumerate(graph.outputs))


def _options(node: ir.Node) -> list[tuple[str, str]]:
    kinds = ir.AttributeType
    plain = kinds.INT, kinds.INTS, kinds.FLOAT, kinds.FLOATS, kinds.STRING, kinds.STRINGS
    return sorted((name, repr(each.value)) for name, each in node.attributes.items() if each.type in plain)


class Walk:
    """Depth first from the outputs. Two exports with one `digest` have the same ops, wired the same way."""

    def __init__(self, file: OnnxFile) -> None:
        self._file, self._hash, graph = file, hashlib.sha256(), file.model.graph
        self.uses: list[Use] = []
        self.nodes: dict[ir.Node, int] = {}  # those that the outputs need, each after those that it reads
        self.inputs = [each for each in graph.inputs if not each.is_initializer()]
        self._places = {each: index for index, each in enumerate(self.inputs)}
        for index, output in enumerate(graph.outputs):
            self._visit(output)
            self._note(None, index, output)
        self.digest = self._hash.hexdigest()

    def is_used_as_stored(self, use: Use) -> bool:
        """Whether it meets what the inputs give with no work done on it, but for transposes and casts."""
        pending, seen = [use.node], set[ir.Node]()
        while pending:
            if (node := pending.pop()) is None or node in self._varying or node in seen:
                continue
            if node.op_type not in ("Transpose", "Cast", "Identity"):
                return False
            seen.add(node)
            pending += (each.node for output in node.outputs for each in output.uses())
        return True

    @cached_property
    def _varying(self) -> set[ir.Node]:
        """The nodes that depend on an input."""
        found = set[ir.Node]()
        for node in self.nodes:
            sources = (aliases_of(value)[-1] for _, _, value in _read_by(node) if value is not None)
            if any(each in self._places or each.producer() in found for each in sources):
                found.add(node)
        return found

    def _producer(self, value: ir.Value | None) -> ir.Node | None:
        if value is None or self._file.stored(source := aliases_of(value)[-1]):
            return None
        return source.producer()

    def _visit(self, output: ir.Value) -> None:
        pending, seen = [(self._producer(output), False)], set[ir.Node]()
        while pending:
            node, is_ready = pending.pop()
            if node is None or node in self.nodes:
                continue
            if is_ready:
                self._hash.update(ascii((node.domain, node.op_type, _options(node))).encode())
                for read in _read_by(node):
                    self._note(*read)
                self.nodes[node] = len(self.nodes)
            elif node not in seen:
                seen.add(node)
                reads = [(self._producer(value), False) for _, _, value in _read_by(node)]
                pending += [(node, True), *reversed(reads)]

    def _note(self, node: ir.Node | None, index: int, value: ir.Value | None) -> None:
        origin: object = None
        if value is not None:
            source = (aliases := aliases_of(value))[-1]
            if tensor := self._file.stored(source):
                self.uses.append(Use(node, index, aliases, tensor))
                origin = "stored"
            elif producer := source.producer():
                origin = self.nodes.get(producer), source.index()
            else:
                origin = self._places.get(source)
        self._hash.update(f"{origin};".encode())
