"""Reshapes, slices, permutations and expansions. Of a stored tensor, each only reads it another way."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import Size, canonical, combine, evaluate, quotient, resolve, total
from kimectl.ir.node import Node
from kimectl.ir.operand import Operand, even_runs
from kimectl.ir.ops.copies import View
from kimectl.ir.ops.lookups import ARANGE


class FreeView(View):
    """Its reference is given a node whose sizes are numbers."""

    def of(self, node: Node, x: Operand) -> Operand | None:
        """The operand that reads `x` so, if strides can say it."""
        raise NotImplementedError


class _Reshape(FreeView):
    def apply(self, x: Node, *shape: Size) -> Node:
        return x if shape == x.shape else Node(self, (x,), shape, x.dtype)

    def reference(self, node: Node, *arguments: Array) -> Array:
        return arguments[0].reshape(resolve(node.shape, {}))

    def of(self, node: Node, x: Operand) -> Operand | None:
        if x.layout == "dense":
            return replace(x, shape=node.shape)
        runs, strides = even_runs(x.shape, x.strides), list[Size]()
        for extent in reversed(node.shape):
            if extent == 1:
                strides.append(1)
                continue
            whole, stride = runs.pop()
            if (rest := quotient(whole, extent)) is None:
                return None
            strides.append(stride)
            if rest != 1:
                runs.append((rest, canonical(combine("*", stride, extent))))
        return replace(x, shape=node.shape, strides=tuple(reversed(strides)))


class _Permute(FreeView):
    """Axis i of its result is `axes[i]` of its operand."""

    def apply(self, x: Node, *axes: int) -> Node:
        return Node(self, (x,), tuple(x.shape[axis] for axis in axes), x.dtype, axes=axes)

    def reference(self, node: Node, *arguments: Array) -> Array:
        return arguments[0].transpose(node.axes)

    def of(self, node: Node, x: Operand) -> Operand | None:
        strides = tuple(x.element_strides[axis] for axis in node.axes)
        if x.layout == "dense" and all(stride == 1 for _, stride in even_runs(node.shape, strides)):
            return replace(x, shape=node.shape)
        return replace(x, shape=node.shape, layout="view", strides=strides)


class _Slice(FreeView):
    """Its options are each axis's start and step. It keeps every axis."""

    def reference(self, node: Node, *arguments: Array) -> Array:
        x = arguments[0][tuple(slice(evaluate(start, {}), None, step) for start, step in node.options)]
        return np.asarray(x[tuple(map(slice, resolve(node.shape, {})))])

    def of(self, node: Node, x: Operand) -> Operand | None:
        pairs = list(zip(node.options, x.element_strides, strict=True))
        offset = total([x.offset, *(combine("*", start, stride) for (start, _), stride in pairs)])
        strides = tuple(canonical(combine("*", step, stride)) for (_, step), stride in pairs)
        return replace(x, shape=node.shape, layout="view", strides=strides, offset=canonical(offset))


class _Expand(FreeView):
    def reference(self, node: Node, *arguments: Array) -> Array:
        return np.broadcast_to(arguments[0], resolve(node.shape, {}))

    def of(self, node: Node, x: Operand) -> Operand | None:
        own = (
            0 if extent == 1 else stride for extent, stride in zip(x.shape, x.element_strides, strict=True)
        )
        return replace(
            x, shape=node.shape, layout="view", strides=(*[0] * (len(node.shape) - len(x.shape)), *own)
        )


def starts(node: Node) -> tuple[Size, ...]:
    """Of each axis of a slice or a range."""
    return tuple(start for start, _ in node.options or ()) if node.op in (SLICE, ARANGE) else ()


def at_sizes(node: Node, dims: Mapping[str, int]) -> Node:
    """With numbers for the sizes that its arguments' values cannot tell."""
    options = node.options
    if starts(node):
        options = tuple((evaluate(start, dims), step) for start, step in options)
    return replace(node, shape=resolve(node.shape, dims), options=options)


RESHAPE = _Reshape("reshape", ("x",), integral=True)
PERMUTE = _Permute("permute", ("x",), integral=True)
SLICE = _Slice("slice", internal=True, integral=True)
EXPAND = _Expand("expand", ("x",), integral=True)
