"""A graph, cut into a spec's lines.

A line computes in f32 and rounds once, so it takes as much as it can: one product, norm or the like with the
elementwise work round it. Views are written where they are read.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import format_size
from kimectl.checkpoints.names import constant_name
from kimectl.importers.traced import maths
from kimectl.importers.traced.checker import reason
from kimectl.importers.traced.dims import plus
from kimectl.importers.traced.graph import Stored, Traced, Value, in_order
from kimectl.importers.traced.names import Names, abbreviated, identifier
from kimectl.importers.traced.precision import MOVES, Precision, rounded_operands
from kimectl.importers.traced.spelling import Text, number_text, spell
from kimectl.ir import ops
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.spec.expression import check_line
from kimectl.spec.scope import Scope
from kimectl.spec.syntax import parse_expression

_LEAVES = ("input", "weight", "constant", "number", "unknown", "arange")
_LOOKUPS = ("embedding", "concat", "rope")
_ROWS = (*maths.REDUCTIONS, *maths.SCANS, "rms_norm", "layer_norm")
_MOST_TERMS = 24  # in a line, which is for people too
# Larger constants would bloat the plan's code, or pass the limits of a spec.
_ALWAYS_CONSTANT, _LARGEST_CONSTANT, _ALL_CONSTANTS = 128, 1 << 14, 40_000


@dataclass(frozen=True)
class Declared:
    """An input, a weight or a constant."""

    name: str
    value: Value
    dtype: DType
    stored: Stored | None = None
    array: Array | None = None
    is_moved: bool = False  # a weight is declared transposed, or an input channels-first


@dataclass(frozen=True)
class Line:
    name: str
    text: str
    value: Value


class Lines:
    """`inputs` and `outputs` are by their names in the spec. What the checker refuses goes to the graph."""

    def __init__(
        self, graph: Traced, inputs: Mapping[str, Value], outputs: Mapping[str, Value], dtype: DType | None
    ) -> None:
        self._graph, self._values = graph, in_order([*inputs.values(), *outputs.values()])
        self.precision = Precision(self._values, list(outputs.values()), dtype)
        self.inputs: list[Declared] = []
        self.weights: list[Declared] = []
        self.constants: list[Declared] = []
        self.lines: list[Line] = []
        self._names = Names([*inputs, *outputs, *graph.dims.buckets, *graph.checkpoint])
        self._unclaimed = {each for each in graph.checkpoint if identifier(each) == each} - {
            *inputs,
            *outputs,
        }
        self._named: dict[Value, str] = {}
        self._tensors: dict[str, Node] = {}
        buckets = graph.dims.largest, {name: sizes[0] for name, sizes in graph.dims.buckets.items()}
        self._scope = Scope(self._tensors, {}, buckets=buckets)
        self._room = _ALL_CONSTANTS
        self._readers = Counter(each for value in self._values for each in value.args)
        self._readers.update(outputs.values())
        for name, value in inputs.items():
            self._declare_input(name, value)
        roots, own = self._roots(list(outputs.values())), dict[Value, str]()
        for name, value in outputs.items():
            if value in roots and self.precision.held(value) is self.precision.nominal(value):
                own.setdefault(value, name)
        for value in self._values:
            if value in roots:
                name = own.get(value) or self._names.new(self._wish(value))
                self._add(name, value, self.precision.held(value))
                self._named[value] = name
        for name, value in outputs.items():
            if own.get(value) != name:
                self._add(name, value, self.precision.nominal(value))

    def _is_view(self, value: Value) -> bool:
        return value.op in MOVES or self.precision.is_free_cast(value)

    def _roots(self, outputs: Sequence[Value]) -> set[Value]:
        """The values that get a line of their own."""
        roots: set[Value] = set()
        anchors: dict[Value, Value | None] = {}  # the op in its expression that needs a launch
        terms: dict[Value, int] = {}
        place = {value: index for index, value in enumerate(self._values)}

        def cut(value: Value) -> None:
            while self._is_view(value):
                value = value.args[0]
            if value.op not in _LEAVES:
                roots.add(value)

        def inner(value: Value) -> Value:
            return inner(value.args[0]) if self.precision.is_free_cast(value) else value

        for value in self._values:
            is_light = maths.is_elementwise(value) or value.op == "batch_norm"
            # Integers in a float line would make all of it f64.
            converts = value.op == "cast" and value.dtype.is_float and not value.args[0].dtype.is_float
            if value.op == "where" and value.dtype.is_float and _reads_integers(value.args[0]):
                cut(value.args[0])
            is_shared = self._readers[value] > 1 and not _is_test_of_input(value)
            if is_shared or value.op in MOVES or (converts and _reads_integers(value.args[0])):
                cut(value)
            for each in value.args[value.op == "embedding" :] if not is_light else ():
                if value.op not in _ROWS or anchors[inner(each)]:
                    cut(each)
            args = [each for each in map(inner, value.args) if each not in roots]
            heavy = sorted((each for each in args if anchors[each]), key=place.__getitem__)
            for each in heavy:
                if each is not heavy[-1] or each.shape != value.shape or value.op == "embedding":
                    cut(each)
            while sum(terms[each] for each in args if each not in roots) > _MOST_TERMS:
                cut(max((each for each in args if each not in roots), key=terms.__getitem__))
            args = [each for each in args if each not in roots]
            is_anchor = not (is_light or value.op in (*_LEAVES, *_LOOKUPS, *MOVES))
            anchors[value] = value if is_anchor else next(filter(None, map(anchors.get, args)), None)
            terms[value] = 0 if value.op in (*_LEAVES, *MOVES) else 1 + sum(terms[each] for each in args)
        for value in outputs:
            cut(value)
        self._anchors = anchors
        return roots

    def _wish(self, value: Value) -> str:
        return abbreviated((self._anchors[value] or value).origin.name, 2) or value.op

    def _add(self, name: str, value: Value, dtype: DType) -> None:
        text = self._text(value, is_tensor=True).text
        try:
            node, given = check_line(parse_expression(text), self._scope, self.precision.dtype)
            # In a spec, arithmetic on integers alone has rules of its own, which a cast settles.
            is_plain = dtype.is_float and any(each.dtype.is_float for each in node.operands)
            if given is not dtype or not (is_plain or text.startswith("cast(") or not dtype.is_float):
                text = f"cast({text}, {dtype})"
        except InputError as error:
            origin = (self._anchors[value] or value).origin
            self._graph.unsupported(origin.op or value.op, origin.place or name, reason(error, self._graph))
        self.lines.append(Line(name, text, value))
        self._enter(name, value, dtype)

    def _enter(self, name: str, value: Value, dtype: DType) -> None:
        self._tensors[name] = tensor(Operand(name, value.shape, dtype))

    def _declare_input(self, name: str, value: Value) -> None:
        order = [0, *range(2, value.rank), 1]
        views = [each for each in self._values if each.args == (value,) and each.options == {"axes": order}]
        is_image = value.rank > 2 and len(views) == self._readers[value] == 1
        self.inputs.append(Declared(name, value, self.precision.held(value), is_moved=is_image))
        seen = views[0] if is_image else value
        self._named[seen] = name
        self._enter(name, seen, self.precision.held(value))

    def _declare(self, value: Value, leaf: Value, array: Array | None = None) -> Text:
        """`value` is the leaf, or a weight's transpose."""
        dtype, held = self.precision.held(leaf), self._graph.leaves.get(leaf) if array is None else array
        name = held.name if isinstance(held, Stored) else leaf.origin.name or "constant"
        if isinstance(held, Stored) and name in self._unclaimed:
            self._unclaimed.remove(name)
        else:
            name = self._names.new(abbreviated(name, 3))
        if isinstance(held, np.ndarray) and held.size > max(
            min(_LARGEST_CONSTANT, self._room), _ALWAYS_CONSTANT
        ):
            held = Stored(constant_name(held), held.view)
        if isinstance(held, Stored):
            self.weights.append(Declared(name, value, dtype, held, is_moved=value is not leaf))
        elif held is not None:
            self._room -= held.size
            self.constants.append(Declared(name, value, dtype, array=held))
        self._named[value] = name
        self._enter(name, value, dtype)
        if isinstance(held, np.ndarray) and held.ndim == 1:  # `rope` takes its frequencies as nothing else
            self._tensors[name] = Node(ops.CONSTANT, (), value.shape, dtype, options=tuple(held.tolist()))
        return Text(name)

    def _text(self, value: Value, is_tensor: bool = False) -> Text:
        """With `is_tensor`, a number will not do."""
        if value.op == "number":
            return self._number(value, is_tensor)
        if value in self._named:
            return Text(self._named[value])
        if value.op == "constant":
            return self._constant(value)
        if value.op in ("weight", "unknown"):
            return self._declare(value, value)
        if value.op == "permute" and value.rank == 2 and value.args[0].op == "weight":
            return self._declare(value, value.args[0])
        if self.precision.is_free_cast(value):
            return self._text(value.args[0], is_tensor)
        if 0 in value.shape:
            self._graph.unsupported(value.origin.op, value.origin.place, "a spec has no empty tensors")
        # Numbers alone would be worked out by the checker, which refuses an infinite result.
        takes_numbers = maths.is_elementwise(value) and any(each.op != "number" for each in value.args)
        args = [self._text(each, not takes_numbers or each.dtype is DType.BOOL) for each in value.args]
        alike = value.args if value.op == "concat" else rounded_operands(value)
        for index, each in enumerate(alike):
            if self._type_of(each) is not (common := self.precision.operands(value)):
                args[index] = Text(f"cast({args[index].text}, {common})")
        if value.op == "expand" and value.args[0].rank != value.rank:
            args = [Text(f"reshape({args[0].text}, {[1] * value.rank})")]
        shapes, dtype = [each.shape for each in value.args], self.precision.held(value)
        return spell(value.op, args, shapes, value.shape, dtype, value.options, value.keywords)

    def _type_of(self, value: Value) -> DType:
        """That of its text, where it is stored."""
        while self._is_view(value):
            value = value.args[0]
        return DType.I32 if value.op == "arange" else self.precision.held(value)

    def _number(self, value: Value, is_tensor: bool) -> Text:
        number = value.options["value"]
        if isinstance(number, str | tuple):  # a line cannot name a bucketed dim, but it can count up to one
            counted = f"arange({format_size(plus(number, 1))})[{format_size(number)}]"
            if not self._graph.dims.at_most(0, number):
                self._graph.unsupported(value.origin.op, value.origin.place, f"{format_size(number)} < 0")
            return Text(f"cast({counted}, {self.precision.held(value)})")
        if math.isnan(number):
            endless = self._number(self._graph.number(math.inf, DType.F32), is_tensor=True).text
            return Text(f"({endless} - {endless})")
        if not is_tensor:
            return number_text(number, self.precision.dtype is DType.F64 or value.dtype is DType.F64)
        if value not in self._named:
            with np.errstate(over="ignore"):
                self._declare(value, value, np.asarray(number).astype(self.precision.held(value).numpy))
        return Text(self._named[value])

    def _constant(self, value: Value) -> Text:
        array = self._graph.leaves[value]
        assert isinstance(array, np.ndarray)
        if array.dtype != object:
            return self._declare(value, value)
        parts = (self._number(self._graph.number(each, value.dtype), True).text for each in array.flat)
        joined = ", ".join(f"reshape({each}, [1])" for each in parts)
        return Text(f"reshape(concat([{joined}]), {list(array.shape)})")


def _reads_integers(value: Value) -> bool:
    """Whether it is an i32 or an i64, or a truth about some."""
    is_truth = value.dtype is DType.BOOL and (maths.is_elementwise(value) or value.op in ("any", "all"))
    steps = in_order([value], lambda each: each.dtype.is_float) if is_truth else [value]
    return any(each.dtype in (DType.I32, DType.I64) and each.op != "number" for each in steps)


def _is_test_of_input(value: Value) -> bool:
    """Such as `attention_mask != 0`, which is cheaper to repeat than to store."""
    return value.op in maths.COMPARISONS and {each.op for each in value.args} == {"input", "number"}
