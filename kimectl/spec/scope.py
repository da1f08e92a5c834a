"""The names that a line can use."""

import ast
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kimectl.base.errors import InputError, suggest
from kimectl.base.tensors import Tensor
from kimectl.ir.node import Node


@dataclass(frozen=True)
class KernelDeclaration:
    """A user's kernel as the lines that call it see it."""

    name: str
    inputs: Mapping[str, Tensor | None]  # None where only the name is declared
    output: Tensor
    reference: ast.expr
    place: str  # of the reference


@dataclass(frozen=True)
class Scope:
    tensors: Mapping[str, Node]
    numbers: Mapping[str, int]  # the fixed dims
    kernels: Mapping[str, KernelDeclaration] = field(default_factory=dict)
    lines: Collection[str] = ()  # every line's name, also of those still to come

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
