"""The graph that a front end builds. Its ops are the spec's own functions.

A `Value` is immutable, and making the same one twice gives the same object, so values are compared with `is`.
Its `dtype` is the one that the source model gives it. What is stored, and in which type, is decided when the
spec is written.

| op | is |
| --- | --- |
| `input`, `weight`, `constant` | a leaf; `Traced.leaves` has what it stands for |
| `number` | a scalar, which is a Python number or a `Size` |
| `unknown` | the result of an op that was refused |
| `reshape`, `permute`, `slice`, `expand` | a view; see `views` |
| `add`, `less`, `both` and the others of `spelling.INFIX`; `neg`, `invert` | an operator |
| any other | the function of that name |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Flag, auto
from hashlib import sha256
from typing import Any, TypeAlias

import numpy as np

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, Size, canonical, format_shape
from kimectl.base.text import printable
from kimectl.importers.traced.dims import Dims

# A number, or a Size that is to be computed with.
Scalar: TypeAlias = bool | float | Size
_MOST_PLACES = 3


class Unsupported(InputError):
    """An op, or this use of it, has no form in a spec. The message says why, and names no place."""


class UnsupportedModel(InputError):
    """Lists every refusal of one model."""


class Reads(Flag):
    """What a value depends on. One that depends on nothing is a constant."""

    NOTHING = 0
    SIZES = auto()
    WEIGHTS = auto()
    INPUTS = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Origin:
    op: str = ""  # as the source model calls it
    place: str = ""  # where it is in the source model
    name: str = ""  # a wish for the name of its line


@dataclass(frozen=True)
class Refusal:
    op: str
    place: str
    why: str


@dataclass(frozen=True)
class Stored:
    """A weight, as checkpoints hold it."""

    name: str
    load: Callable[[], Array]


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Its operators are `maths.elementwise`. For comparisons, call that."""

    graph: Traced
    op: str
    args: tuple[Value, ...]
    shape: Shape
    dtype: DType
    options: Mapping[str, Any]  # numbers, sizes, words, and lists of those
    keywords: tuple[str, ...]  # the names of its last arguments, where those are given by name
    origin: Origin
    reads: Reads
    serial: int  # it is above those of its arguments

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether the sizes of a call are all that it may depend on."""
        return self.reads in Reads.SIZES

    @property
    def named(self) -> dict[str, Value]:
        return dict(zip(self.keywords, self.args[len(self.args) - len(self.keywords) :], strict=True))

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {format_shape(self.shape)}>"

    def __add__(self, other: Operand) -> Value:
        return _operator("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _operator("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _operator("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _operator("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _operator("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _operator("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _operator("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _operator("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return _operator("both", self, other)

    def __or__(self, other: Operand) -> Value:
        return _operator("either", self, other)

    def __neg__(self) -> Value:
        return _operator("neg", self)

    def __invert__(self) -> Value:
        return _operator("invert", self)


Operand: TypeAlias = Value | Scalar


def _operator(op: str, *operands: Operand) -> Value:
    from kimectl.importers.traced.maths import elementwise  # which builds on this module

    return elementwise(op, *operands)


@dataclass(eq=False)
class Traced:
    """A model. `title` says where it came from, and `given` is the user's `dims`."""

    name: str
    title: str = ""
    given: Mapping[str, object] | None = None
    inputs: dict[str, Value] = field(default_factory=dict)  # by the model's names, as are the outputs
    outputs: dict[str, Value] = field(default_factory=dict)
    leaves: dict[Value, Stored | Array] = field(default_factory=dict)  # of the weights and the constants
    checkpoint: list[str] = field(default_factory=list)  # the names of all its tensors, used or not
    refusals: list[Refusal] = field(default_factory=list)
    origin: Origin = Origin()  # of the values that are being made

    def __post_init__(self) -> None:
        self.dims = Dims(self.given)
        self.memo: dict[object, Any] = {}  # for what is worked out about values
        self._values: dict[object, Value] = {}

    def input(self, name: str, shape: Sequence[Size], dtype: DType) -> Value:
        """Each axis is a number, or what `dims.declare` gave."""
        if name in self.inputs:
            raise InputError(f"the model has two inputs named '{printable(name)}'")
        self.inputs[name] = self.make("input", (), shape, dtype, {"name": name}, reads=Reads.INPUTS)
        return self.inputs[name]

    def weight(self, name: str, shape: Sequence[int], dtype: DType, load: Callable[[], Array]) -> Value:
        """A tensor that a refit finds under `name`. `load` may be called often, so it should be cheap.

        Declare the unused ones too, or add their names to `checkpoint`, so that a refit can ignore them.
        """
        value = self.make("weight", (), shape, dtype, {"name": name}, reads=Reads.WEIGHTS)
        if value not in self.leaves:
            self.leaves[value] = Stored(name, load)
            self.checkpoint.append(name)
        return value

    def constant(self, values: object, dtype: DType | None = None) -> Value:
        """A tensor that no refit changes. An array of objects may hold sizes; `sizes` makes one."""
        array = np.asarray(values)
        if array.dtype == object and all(isinstance(each, int) for each in array.flat):
            array = array.astype(np.int64)
        dtype = dtype or (DType.I64 if array.dtype == object else find_dtype(array.dtype.name))
        if dtype is None:
            raise Unsupported(f"kimectl has no {array.dtype.name}")
        if array.dtype != object:
            array = array.astype(dtype.numpy, copy=False)
        first: Any = array.flat[0] if array.size else None
        if array.size == 1 or (array.size and array.dtype != object and (array == first).all()):
            return self.full(array.shape, first if array.dtype == object else np.asarray(first).item(), dtype)
        if dtype in (DType.I32, DType.I64) and first == 0 and (array.ravel() == np.arange(array.size)).all():
            places = self.make("arange", (), [array.size], dtype)
            return places if array.ndim == 1 else self.make("reshape", (places,), array.shape, dtype)
        if array.dtype == object:
            key, reads = repr(array.tolist()), Reads.SIZES
        else:
            key, reads = sha256(array.tobytes()).hexdigest(), Reads.NOTHING
        value = self.make("constant", (), array.shape, dtype, {"key": key}, reads=reads)
        self.leaves.setdefault(value, array)
        return value

    def sizes(self, sizes: Sequence[Size]) -> Value:
        """A shape, as a vector of i64."""
        array = np.empty(len(sizes), object)
        for index, size in enumerate(sizes):
            array[index] = size
        return self.constant(array)

    def number(self, value: Scalar, dtype: DType) -> Value:
        """A scalar. A float is not rounded to `dtype`, since lines compute in f32."""
        if isinstance(value, str | tuple):
            value = canonical(value)
        if isinstance(value, str | tuple):
            return self.make("number", (), (), dtype, {"value": value}, reads=Reads.SIZES)
        kind = float if dtype.is_float else bool if dtype is DType.BOOL else int
        return self.make("number", (), (), dtype, {"value": kind(value)})

    def full(self, shape: Sequence[Size], value: Scalar, dtype: DType) -> Value:
        number = self.number(value, dtype)
        return self.make("expand", (number,), shape, dtype) if shape else number

    def unknown(self, shape: Sequence[Size], dtype: DType) -> Value:
        """Stands for the result of a refused op, so that the ops after it can still be judged."""
        return self.make("unknown", (), shape, dtype, {"serial": len(self._values)}, reads=Reads.UNKNOWN)

    def output(self, name: str, value: Value) -> None:
        if name in self.outputs:
            raise InputError(f"the model has two outputs named '{printable(name)}'")
        self.outputs[name] = value

    def make(
        self,
        op: str,
        args: Sequence[Value],
        shape: Sequence[Size],
        dtype: DType,
        options: Mapping[str, Any] | None = None,
        keywords: Sequence[str] = (),
        reads: Reads = Reads.NOTHING,
    ) -> Value:
        """Checks nothing. Front ends call the functions of `views`, `maths` and `images` instead."""
        args, options, keywords = tuple(args), dict(options or {}), tuple(keywords)
        shape = tuple(canonical(each) if isinstance(each, tuple) else each for each in shape)
        key = op, args, shape, dtype, repr(sorted(options.items())), keywords
        if key not in self._values:
            for each in args:
                reads |= each.reads
            if not all(isinstance(each, int) for each in shape):
                reads |= Reads.SIZES
            fields = op, args, shape, dtype, options, keywords, self.origin, reads, len(self._values)
            self._values[key] = Value(self, *fields)
        return self._values[key]

    @contextmanager
    def at(self, op: str, place: str, name: str = "") -> Iterator[None]:
        """Around the translation of one op. It gives the new values their origin, and records a refusal.

        An `Unsupported` ends the block and goes no further, so check afterwards whether it gave a result.
        """
        outer, self.origin = self.origin, Origin(op, place, name)
        try:
            yield
        except Unsupported as error:
            self.unsupported(op, place, str(error))
        finally:
            self.origin = outer

    def unsupported(self, op: str, place: str, why: str) -> None:
        self.refusals.append(Refusal(op, place, why))

    def check(self) -> None:
        """Raises one error that lists every refusal so far."""
        groups: dict[tuple[str, str], list[str]] = {}
        for each in dict.fromkeys(self.refusals):
            groups.setdefault((each.op, each.why), []).append(each.place)
        if not groups:
            return
        count = sum(map(len, groups.values()))
        lines = [
            f"{self.title or self.name} has {count} op{'s' if count > 1 else ''} that kimectl cannot run:"
        ]
        for (op, why), places in groups.items():
            lines.append(printable(f"  {op}: {why}"))
            for start in range(0, len(places), _MOST_PLACES):
                lines.append(printable(f"    at {'; '.join(places[start : start + _MOST_PLACES])}"))
        raise UnsupportedModel("\n".join(lines))


def in_order(roots: Iterable[Value], known: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """All that the roots need, each after its arguments. It stops at what is `known`, and omits that."""
    order: list[Value] = []
    seen: set[Value] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            order.append(value)
        elif value not in seen and not known(value):
            seen.add(value)
            pending += [(value, True), *((each, False) for each in reversed(value.args))]
    return order
