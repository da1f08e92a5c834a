"""Ops whose every element is found from its own place. A kernel reads one as it reads a tensor."""

from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.faults import Fault
from kimectl.base.sizes import Shape, Size, canonical, resolve, total
from kimectl.ir.node import NUMBER, Node, Op, is_integral
from kimectl.ir.ops.elementwise import ADD, CAST, CLAMP, MAXIMUM, MINIMUM, SUB, WHERE, Truth


class Lookup(Op):
    """Its arguments are read from memory."""


class _Embedding(Lookup):
    """Of ids, and a table with two axes. Inside other ids, that of one column has its own ids' shape."""

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[1:]

    def reference(self, node: Node, *arguments: Array) -> Array:
        ids, table = arguments[0].astype(np.int64), arguments[1]
        check_ids(ids, len(table))
        return np.asarray(table[ids] if len(node.shape) > ids.ndim else table[ids, 0])


def is_index(node: Node) -> bool:
    """Whether an embedding's launch can work these ids out on its way, in integers."""
    if node.op is NUMBER:
        return is_integral(node)
    if node.source:
        return not node.dtype.is_float
    if node.op is EMBEDDING:
        return node.shape == node.args[0].shape and all(map(is_index, node.args))
    is_exact = node.op in (ADD, SUB, CLAMP, WHERE, MAXIMUM, MINIMUM) or (
        node.op is CAST and node.dtype is DType.I64
    )
    return (is_exact or isinstance(node.op, Truth)) and all(map(is_index, node.args))


def check_ids(ids: Array, rows: int) -> None:
    if (outside := ids[(ids < 0) | (ids >= rows)]).size:
        raise InputError(Fault.ID_OUTSIDE.message(int(outside.flat[0]), rows))


class _Gather(Lookup):
    """Of x and ids, along the one of its `axes`. The ids have x's rank, and broadcast to the result."""

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:1]

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, ids, (axis,) = arguments[0], arguments[1].astype(np.int64), node.axes
        check_ids(ids, x.shape[axis])
        return np.take_along_axis(x, ids, axis)


class _Concat(Lookup):
    """Along the one of its `axes`. On the others, a part of size 1 is repeated."""

    def shape(self, parts: tuple[Node, ...], axis: int) -> Shape:
        extents: list[Size] = []
        for index, sizes in enumerate(zip(*(part.shape for part in parts), strict=True)):
            if index != axis and len(set(sizes) - {1}) > 1:
                listed = " and ".join(part.description for part in parts)
                raise InputError(f"{listed} differ on axis {index}, and are joined along axis {axis}")
            extents.append(canonical(total(sizes)) if index == axis else next(iter(set(sizes) - {1}), 1))
        return tuple(extents)

    def reference(self, node: Node, *arguments: Array) -> Array:
        (axis,) = node.axes
        others = np.broadcast_shapes(*(each.shape[:axis] + each.shape[axis + 1 :] for each in arguments))
        parts = [
            np.broadcast_to(each, (*others[:axis], each.shape[axis], *others[axis:])) for each in arguments
        ]
        return np.concatenate(parts, axis)


@dataclass(frozen=True)
class Rotation:
    """Each pair of a head's first columns turns by its frequency, in radians a position."""

    frequencies: tuple[float, ...]
    interleaved: bool  # a pair is two neighbours, rather than one column from each half
    scale: float = 1.0  # of the columns that turn

    def __repr__(self) -> str:
        scale = f", scale={self.scale}" if self.scale != 1 else ""
        return f"Rotation(frequencies={self.frequencies}, interleaved={self.interleaved}{scale})"

    @property
    def pairs(self) -> tuple[slice, slice]:
        half = len(self.frequencies)
        if self.interleaved:
            return slice(0, 2 * half, 2), slice(1, 2 * half, 2)
        return slice(0, half), slice(half, 2 * half)

    def angles(self, positions: Array) -> Array:
        return np.asarray(positions[..., None, None].astype(np.float64) * np.array(self.frequencies))


class _Rope(Lookup):
    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:1]

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, angles = arguments[0].astype(np.float64), node.options.angles(arguments[1])
        first, second = node.options.pairs
        a, b = x[..., first], x[..., second]
        cos, sin = np.cos(angles) * node.options.scale, np.sin(angles) * node.options.scale
        x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
        return x


class _Arange(Lookup):
    """Its options are its start and step, as a slice has them, unless those are 0 and 1."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        ((start, step),) = node.options or ((0, 1),)
        return np.asarray(start + step * np.arange(*resolve(node.shape, {})), np.int32)


class _Constant(Lookup):
    """Its options are its elements, each of which its dtype holds exactly."""

    def keeps_integers(self, node: Node) -> bool:
        return not node.dtype.is_float

    def reference(self, node: Node, *arguments: Array) -> Array:
        return np.array(node.options, np.float64).astype(node.dtype.numpy).reshape(resolve(node.shape, {}))


EMBEDDING = _Embedding("embedding", ("ids", "table"), integral=True)
GATHER = _Gather("gather", ("x", "ids"), integral=True)
CONCAT = _Concat("concat", integral=True)
ROPE = _Rope("rope", ("x", "positions"))
ARANGE = _Arange("arange", counts=True, never_negative=True)
CONSTANT = _Constant("constant", internal=True)
