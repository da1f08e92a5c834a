"""A spec as the function that it computes, without its names and its roundings, and its values on samples."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.tensors import Quantization, Tensor, Weight
from kimectl.checkpoints.loading import host_values
from kimectl.ir import ops
from kimectl.ir.evaluation import run_definitions
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.spec.model import Spec
from kimectl.tensorio.values import whole
from kimectl.verify.samples import Distribution, random_array

Dims = Mapping[str, int]

# A larger tensor repeats this many random values. It is a prime, so that no two rows are alike.
_POOL = 1_000_003
# Roughly what NumPy takes on one core, in nanoseconds. Counts and not a clock, so that every machine agrees.
_GIVEN_ELEMENT, _QUANTISED_ELEMENT, _COMPUTED_ELEMENT, _FLOP = 10, 30, 30, 0.04


@dataclass(frozen=True)
class Given:
    """A tensor that is drawn at random. Those of one `seed` are drawn alike."""

    seed: str
    tensor: Tensor
    distribution: Distribution
    transposed: bool = False
    quantization: Quantization | None = None

    @property
    def identity(self) -> str:
        return f"{self.seed} {self.transposed} {self.quantization}"

    def draw(self, dims: Dims) -> Array:
        shape, dtype = resolve(self.tensor.shape, dims), self.tensor.dtype
        if math.prod(shape) > _POOL and not self.distribution.on_host:
            values = np.resize(random_array(Tensor(self.seed, (_POOL,), dtype), self.distribution, {}), shape)
        else:
            values = random_array(replace(self.tensor, name=self.seed), self.distribution, dims)
        values = values.T if self.transposed else values
        if not self.quantization:
            return values
        weight = Weight(self.tensor.name, shape, dtype, self.tensor.name, quantization=self.quantization)
        return whole(weight, host_values(weight, values))


def is_wide(dtype: DType) -> bool:
    """Whether rounding to it is only noise. Rounding to a byte or to an integer is part of the maths."""
    return dtype.is_float and dtype.bytes > 1


def exact_graph(spec: Spec) -> Graph:
    """Its live lines in float64, with users' kernels as their references, and a line for each product."""
    definitions: list[Definition] = []
    for line in spec.lines:
        start = len(definitions)

        def exact(node: Node, line: Definition = line, start: int = start) -> Node:
            if reference := node.reference:
                node = Node(ops.CAST, (reference.rewrite(exact),), node.shape, node.dtype)
            if node.op is ops.CAST and is_wide(node.dtype):
                return replace(node, dtype=DType.F64)
            if not isinstance(node.op, ops.Product):
                return node
            output = Operand(f"{line.name} {len(definitions) - start}", node.shape, DType.F64)
            definitions.append(replace(line, outputs=(output,), values=(node,)))
            return tensor(output)

        value = line.value.rewrite(exact)
        output = replace(line.output, dtype=DType.F64) if is_wide(line.output.dtype) else line.output
        definitions.append(replace(line, outputs=(output,), values=(value,)))
    return replace(spec.graph, definitions=tuple(definitions))


def identity(line: Definition, known: Mapping[str, str]) -> str:
    """A hash of what it computes from tensors of these identities, however that is divided into lines."""

    def hashed(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def rounded(value: str, dtype: DType) -> str:
        return value if is_wide(dtype) else hashed(value, dtype)

    def of(node: Node) -> str:
        if view := node.source:
            plain = view.layout == "dense"
            return (
                known[node.name] if plain else hashed(known[node.name], view.shape, view.strides, view.offset)
            )
        if node.op is ops.CAST:
            return rounded(of(node.args[0]), node.dtype)
        attributes = node.shape, node.value, node.window, node.axes, node.options
        return hashed(node.op.name, attributes, *map(of, node.args))

    return rounded(of(line.value), line.output.dtype)


def identities(lines: Iterable[Definition], given: Mapping[str, str]) -> dict[str, str]:
    known = dict(given)
    for line in lines:
        known[line.name] = identity(line, known)
    return known


@dataclass(frozen=True)
class Part:
    """Some lines of a graph, and the tensors that they start from."""

    lines: Sequence[Definition]
    given: Mapping[str, Given]

    def seconds(self, dims: Dims) -> float:
        nanoseconds = 0.0
        for each in self.given.values():
            each_element = _QUANTISED_ELEMENT if each.quantization else _GIVEN_ELEMENT
            nanoseconds += each_element * math.prod(resolve(each.tensor.shape, dims))
        for node in (node for line in self.lines for node in line.value.walk() if not node.source):
            each_element = _GIVEN_ELEMENT if isinstance(node.op, ops.View) else _COMPUTED_ELEMENT
            nanoseconds += each_element * math.prod(resolve(node.shape, dims))
            nanoseconds += _FLOP * evaluate(node.op.flops(node), dims)
        return nanoseconds / 1e9

    def values(self, names: Collection[str], dims: Dims) -> dict[str, Array]:
        tensors = {name: each.draw(dims) for name, each in self.given.items()}
        return {name: value for name, value in run_definitions(self.lines, tensors, dims) if name in names}
