"""A spec as a PyTorch function, written as a careful user would write it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kimectl.base.dtypes import DType
from kimectl.base.sizes import fixed
from kimectl.bench.peers.layers import layers, match_layer
from kimectl.bench.peers.patterns import is_weight, nodes, peer_lines, stackable
from kimectl.bench.peers.torch_calls import ONE, converter, fused_call, named, plain_call, stack_of, with_bias
from kimectl.bench.peers.torch_products import in_columns, padded_stack
from kimectl.bench.peers.torch_sequences import KNOWN, Known
from kimectl.bench.peers.torch_windows import fold, layer_function
from kimectl.ir import ops
from kimectl.ir.graph import Definition
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.spec.model import Spec

Tensors = Mapping[str, Any]
Compute = Callable[[dict[str, Any]], Any]
Model = Callable[[Tensors], dict[str, Any]]


@dataclass(frozen=True)
class _Stack:
    """Products of one x as one call. If all have a bias, their members are the sums."""

    products: tuple[Node, ...]
    sums: tuple[Node, ...]

    @property
    def members(self) -> tuple[Node, ...]:
        return self.sums or self.products

    @property
    def name(self) -> str:
        return "+".join(product.args[1].name for product in self.products)

    @property
    def result(self) -> str:
        """The name under which the whole is kept. The same weights may also be stacked for another x."""
        return f"{self.name} of {hash(self.products[0].args[0])}"

    @property
    def whole(self) -> Node:
        first = self.products[0]
        product = replace(first, args=(first.args[0], named(self.name, first.args[1].dtype), *first.args[2:]))
        if not self.sums:
            return product
        bias = Operand(f"{self.name} bias", product.shape[-1:], first.args[1].dtype)
        return replace(product, op=ops.ADD, args=(product, tensor(bias)))

    def prepare(self, tensors: Tensors) -> dict[str, Any]:
        stacked = {self.name: torch.cat([tensors[each.args[1].name] for each in self.products], -2)}
        if self.sums:
            stacked[f"{self.name} bias"] = torch.cat([tensors[each.args[1].name] for each in self.sums])
        return stacked


def _stacks(lines: Sequence[Definition]) -> list[_Stack]:
    sums = {node.args[0]: node for node in nodes(lines) if with_bias(node) and is_weight(node.args[1])}
    return [
        _Stack(products, tuple(sums[each] for each in products) if sums.keys() >= set(products) else ())
        for products in stackable(lines)
    ]


def prepared(spec: Spec, tensors: Tensors) -> dict[str, Any]:
    """`tensors`, and what a user would have ready: things made from weights alone, and scales in columns."""
    lines, result = peer_lines(spec), dict(tensors)
    for stack in _stacks(lines):
        result |= stack.prepare(tensors)
    for line in lines:
        for layer in layers(line.value):
            result |= fold(layer, tensors)
    for node in nodes(lines):
        if node.op is ops.RAGGED_LINEAR:
            result[stack_of(node).name] = padded_stack([tensors[w.name] for w in node.args[1:-1]])
        elif node.op is ops.SCALED_LINEAR and (scales := node.args[2]).name in tensors:
            result[scales.name] = in_columns(tensors[scales.name]).view(tensors[scales.name].shape)
    result[KNOWN] = Known(spec, list(nodes(lines)), tensors)
    return result | {ONE.name: torch.ones(1, device=next(iter(tensors.values())).device)}


def spellings(spec: Spec) -> list[tuple[bool, bool]]:
    """The values of `stack` and `fuse` that give different models."""
    lines = peer_lines(spec)
    fuses = any(
        any(fused_call(node, line.output.dtype) for node in line.value.walk())
        or any(layer.relu for layer in layers(line.value))
        for line in lines
    )
    stacks = (True, False) if stackable(lines) else (False,)
    return [(stack, fuse) for stack in stacks for fuse in ((False, True) if fuses else (False,))]


def torch_model(spec: Spec, stack: bool, fuse: bool) -> Model:
    """Takes `prepared` tensors. `fuse` uses the libraries' calls that have an epilogue."""
    needed = peer_lines(spec)
    stacked = {member: each for each in _stacks(needed) for member in each.members} if stack else {}

    def translate(node: Node, line: DType) -> Compute:
        """Closures rather than a walk of the tree at each call, since torch.compile can trace those."""
        name, number = node.name, node.value
        if node.op is ops.TENSOR:
            return lambda values: values[name]
        if node.op is ops.NUMBER:
            return lambda values: number
        if node.reference:
            return _applied(converter(node.dtype), [translate(node.reference, node.dtype)])
        if own := stacked.get(node):
            start = sum(fixed(each.shape[-1]) for each in own.members[: own.members.index(node)])
            return _columns(own.result, translate(own.whole, line), start, start + fixed(node.shape[-1]))
        args: Sequence[Node]
        if layer := match_layer(node):
            function = layer_function(layer, fuse)
            args = [*(named(each, line) for each in layer.names), *layer.operands]
        elif node.op is ops.ADD and node.args[0] in stacked:
            function, args = operator.add, node.args
        else:
            may_fuse = fuse and not any(each in stacked for part in node.args for each in (part, *part.args))
            function, args = (may_fuse and fused_call(node, line)) or plain_call(node, line)
        return _applied(
            function, [_whole(argument, node, line) or translate(argument, line) for argument in args]
        )

    def stored(value: Node, dtype: DType) -> Compute:
        compute = _applied(converter(dtype), [translate(value, dtype)])
        return _applied(torch.Tensor.contiguous, [compute]) if value.op is ops.TRANSPOSE else compute

    outputs = spec.graph.outputs
    lines = [(line.name, stored(line.value, line.output.dtype)) for line in needed]
    # A value is dropped after its last use, so that its memory, still in the cache, serves the next one.
    last_reader = {
        stacked[node].result if node in stacked else node.name: line.name
        for line in needed
        for node in nodes([line])
    }
    temporary = {*(name for name, _ in lines), *(each.result for each in stacked.values())} - set(outputs)
    dead = {name: [key for key in temporary if last_reader.get(key) == name] for name, _ in lines}

    def model(tensors: Tensors) -> dict[str, Any]:
        values = dict(tensors)
        for name, compute in lines:
            values[name] = compute(values)
            values = {key: value for key, value in values.items() if key not in dead[name]}
        return {name: values[name] for name in outputs}

    return model


def _whole(argument: Node, reader: Node, line: DType) -> Compute | None:
    """A number among wide integers, as an int. With a float, PyTorch would compute in f32."""
    wide = (DType.I32, DType.I64)
    if argument.op is not ops.NUMBER or not argument.value.is_integer() or line not in wide:
        return None
    number = int(argument.value)
    return (lambda values: number) if all(each.dtype in wide for each in reader.operands) else None


def _applied(function: Callable[..., Any], operands: Sequence[Compute]) -> Compute:
    return lambda values: function(*[operand(values) for operand in operands])


def _columns(name: str, whole: Compute, start: int, stop: int) -> Compute:
    """One member of a stack. The whole is kept under `name` for the others."""

    def compute(values: dict[str, Any]) -> Any:
        if name not in values:
            values[name] = whole(values)
        return values[name][..., start:stop]

    return compute
