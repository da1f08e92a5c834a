"""The names that a line can use."""

import ast
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError, suggest
from kimectl.base.sizes import (
    Condition,
    Shape,
    Size,
    canonical,
    evaluate,
    format_dims,
    is_never_negative,
    names_in,
    never_shrinks,
)
from kimectl.base.tensors import Tensor
from kimectl.ir.node import Node
from kimectl.ir.ops.python import PythonReference


@dataclass(frozen=True)
class DeclaredOutput:
    """What it leaves open is as in the argument that a call gives for the input `like`."""

    shape: Shape | None
    dtype: DType | None
    like: str = ""
    in_place: bool = False


@dataclass(frozen=True)
class KernelDeclaration:
    """A user's kernel as the lines that call it see it."""

    name: str
    inputs: Mapping[str, Tensor | None]  # None where only the name is declared
    outputs: Mapping[str, DeclaredOutput]
    reference: Mapping[str, ast.expr] | PythonReference  # an expression may use the outputs before it
    place: str  # of the reference
    bounds: Mapping[str, Size]  # of the inputs that are indices

    @property
    def dtype(self) -> DType | None:
        """Of a call, if it has one output, whose dtype no argument decides."""
        first, *others = self.outputs.values()
        return None if others else first.dtype


@dataclass(frozen=True)
class Scope:
    tensors: Mapping[str, Node]
    numbers: Mapping[str, int]  # the fixed dims
    kernels: Mapping[str, KernelDeclaration] = field(default_factory=dict)
    lines: Collection[str] = ()  # every line's name, also of those still to come
    buckets: Sequence[Mapping[str, int]] = ({},)
    conditions: dict[Size, Condition] = field(default_factory=dict)  # that the lines so far put on a call

    @property
    def sizes(self) -> dict[str, int | str]:
        """All dims, as arithmetic on them sees them."""
        return {**self.numbers, **{name: name for name in self.buckets[0]}}

    def look_up(self, name: str) -> Node | float:
        if name in self.tensors:
            return self.tensors[name]
        if name in self.lines:
            raise InputError(f"'{name}' is not computed yet: a line can use only the lines above it")
        if name in self.numbers:
            return float(self.numbers[name])
        if name == "inf":
            return math.inf
        if any(name in tensor.shape for tensor in self.tensors.values()):
            raise InputError(f"the dim '{name}' is bucketed, and only a fixed dim can stand for a number")
        raise InputError(f"unknown tensor '{name}'{suggest(name, self.tensors)}")

    def require(self, low: Size, high: Size, fact: str) -> None:
        """That `low <= high`: now at every bucket, and in each call whose sizes could break it."""
        if is_never_negative(room := canonical(("-", high, low))):
            return
        for dims in self.buckets:
            if evaluate(room, dims) < 0:
                where = f" at {format_dims(dims)}" if names_in(room) else ""
                raise InputError(f"it must hold that {fact}, but it does not{where}")
        # What only falls as the dims grow holds for every call that fits a bucket.
        if not never_shrinks(("-", 0, room)):
            self.conditions.setdefault(room, Condition(("<=", 0, room), f"it must hold that {fact}"))
