"""One node as its translation sees it, and the table of translations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import Size
from kimectl.importers.traced.graph import Reads, Traced, Unsupported, Value, in_order
from kimectl.importers.traced.known import fixed, known, known_sizes
from kimectl.tensorio.mapped import fetch
from kimectl.tensorio.onnx_file import OnnxFile, dtype_of

MOST_FOLDED = 1 << 22  # elements of a constant that is worked out here
MOST_LISTED = 4096  # numbers in a setting, and tensors in a sequence
MICROSOFT = "com.microsoft"


class Lacking(Exception):
    """A node needs to know more of a refused node's result than is known."""


@dataclass(frozen=True)
class Tensors:
    """One of ONNX's sequences, which exist only while compiling."""

    items: tuple[Value, ...]


Result: TypeAlias = Value | Tensors
# It gives the node's outputs in order. Those that are None or left out are refused, if anything reads them.
Translation: TypeAlias = Callable[["Call"], Result | Sequence[Result | None]]
_Translation = TypeVar("_Translation", bound=Translation)

TRANSLATIONS: dict[tuple[str, str], Translation] = {}  # by domain and op


def translates(*ops: str, domain: str = "") -> Callable[[_Translation], _Translation]:
    def enter(translation: _Translation) -> _Translation:
        TRANSLATIONS.update({(domain, op): translation for op in ops})
        return translation

    return enter


def element_type(code: int) -> DType:
    if isinstance(dtype := dtype_of(ir.DataType(code)), str):
        raise Unsupported(f"kimectl has no {dtype}")
    return dtype


def _sizes_in(value: Value) -> list[Size]:
    leaf = value.graph.leaves.get(value)
    held = (
        leaf.flat if isinstance(leaf, np.ndarray) and leaf.dtype == object else [value.options.get("value")]
    )
    return [*value.shape, *(each for each in held if isinstance(each, str | tuple))]


class Call:
    """It notes which inputs and attributes were looked at, so that no other is silently ignored."""

    def __init__(
        self, node: ir.Node, opset: int, graph: Traced, file: OnnxFile, argument: Callable[[int], Result]
    ) -> None:
        self.op, self.opset, self.graph = node.op_type, opset, graph
        self.output_count = len(node.outputs)
        self._node, self._file, self._argument = node, file, argument
        self._inputs = {index for index, value in enumerate(node.inputs) if value is not None}
        self._unread_inputs, self._unread = set(self._inputs), set(node.attributes)

    def check_all_read(self) -> None:
        if self._unread:
            raise Unsupported(f"its attribute {min(map(str, self._unread))} is not supported")
        if self._unread_inputs:
            raise Unsupported(f"its input {min(self._unread_inputs)} is not supported")

    def ignore(self, *unread: str | int) -> None:
        """For attributes and inputs that do not change the result."""
        self._unread -= set(unread)
        self._unread_inputs -= set(unread)

    def wants(self, output: int) -> bool:
        outputs = self._node.outputs
        return output < len(outputs) and bool(outputs[output].uses() or outputs[output].is_graph_output())

    def has(self, index: int) -> bool:
        return index in self._inputs

    def argument(self, index: int) -> Result:
        if not self.has(index):
            raise Unsupported(f"it lacks its input {index}")
        self._unread_inputs.discard(index)
        return self._argument(index)

    def __getitem__(self, index: int) -> Value:
        if not isinstance(found := self.argument(index), Value):
            raise Unsupported(f"its input {index} is a sequence")
        return found

    def optional(self, index: int) -> Value | None:
        return self[index] if self.has(index) else None

    def operands(self) -> list[Value]:
        return [self[index] for index in range(len(self._node.inputs))]

    def sequence(self, index: int) -> tuple[Value, ...]:
        if not isinstance(found := self.argument(index), Tensors):
            raise Unsupported(f"its input {index} is no sequence")
        return found.items

    def array(self, index: int, what: str, most: int = MOST_LISTED) -> Array:
        """An input that must be known while compiling. It may hold sizes."""
        if Reads.UNKNOWN in (value := self[index]).reads:
            raise Lacking
        if not value.is_constant:
            raise Unsupported(f"{what} must follow from constants and shapes, not from a tensor's values")
        if math.prod(fixed(value.shape, f"the length of {what}")) > most:
            raise Unsupported(f"{what} passes the limit of {most:,} numbers")
        if (found := known(value, MOST_FOLDED)) is None:
            fixed([size for step in in_order([value]) for size in _sizes_in(step)], what)
            raise Unsupported(f"{what} cannot be worked out within the limit of {MOST_FOLDED:,} elements")
        return found

    def sizes(self, index: int, what: str) -> list[Size]:
        self.array(index, what)  # which has the limits, and words the refusals
        return known_sizes(self[index], what)

    def numbers(self, index: int, what: str) -> list[float]:
        found = list(self.array(index, what).flat)
        fixed([each for each in found if isinstance(each, str | tuple)], what)
        return [float(each) for each in found]

    def listed(self, index: int, name: str) -> list[int] | None:
        """Whole numbers that older opsets have as an attribute, and newer ones as an input."""
        if self.has(index):
            return fixed(self.sizes(index, f"its {name}"), f"its {name}")
        return self.integers(name) if name in self._node.attributes else None

    def _attribute(self, name: str, kind: ir.AttributeType, default: Any) -> Any:
        self._unread.discard(name)
        attribute = self._node.attributes.get(name)
        if attribute is None or (attribute.value is None and default is not None):
            if default is None:
                raise Unsupported(f"it lacks its attribute {name}")
            return default
        if attribute.type is not kind or attribute.is_ref():
            raise Unsupported(f"its attribute {name} is not of the type {kind.name}")
        return attribute.value

    def states(self, name: str) -> bool:
        return name in self._node.attributes

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, ir.AttributeType.INT, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def integers(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        return [int(each) for each in self._attribute(name, ir.AttributeType.INTS, default)]

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, ir.AttributeType.FLOAT, default))

    def fractions(self, name: str) -> list[float]:
        return [float(each) for each in self._attribute(name, ir.AttributeType.FLOATS, None)]

    def text(self, name: str, default: str | None = None) -> str:
        return str(self._attribute(name, ir.AttributeType.STRING, default))

    def choice(self, name: str, *words: str) -> str:
        """The first is the default."""
        if (word := self.text(name, words[0])) not in words:
            raise Unsupported(f"{name}={word[:60]} is not supported")
        return word

    def tensor(self, name: str) -> Array:
        stored = self._file.lazy(self._attribute(name, ir.AttributeType.TENSOR, None), name)
        if isinstance(stored.dtype, str):
            raise Unsupported(f"kimectl has no {stored.dtype}")
        return fetch(stored.load())

    def subgraph(self, name: str) -> ir.Graph:
        graph: ir.Graph = self._attribute(name, ir.AttributeType.GRAPH, None)
        return graph
