"""A spec as a PyTorch function, written as a careful user would write it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kimectl.base.dtypes import DType
from kimectl.bench.peers.layers import layers, match_layer
from kimectl.bench.peers.patterns import nodes, pair_in
from kimectl.bench.peers.torch_calls import ONE, converter, fused_call, plain_call, stack_of
from kimectl.bench.peers.torch_products import in_columns, padded_stack
from kimectl.bench.peers.torch_windows import fold, layer_function
from kimectl.ops.node import NUMBER, TENSOR, TRANSPOSE, Node
from kimectl.spec.model import Spec

Tensors = Mapping[str, Any]
Compute = Callable[[dict[str, Any]], Any]
Model = Callable[[Tensors], dict[str, Any]]


def stacked_pairs(spec: Spec) -> dict[str, tuple[Node, Node]]:
    """Pairs of products of one x, by the name of the stacked weight that makes them one."""
    weights = {weight.name for weight in spec.weights}
    pairs = filter(None, (pair_in(line.value, weights) for line in spec.lines))
    return {"+".join(product.args[1].name for product in pair): pair for pair in pairs}


def prepared(spec: Spec, tensors: Tensors) -> dict[str, Any]:
    """`tensors`, and what a user would have ready: things made from weights alone, and scales in columns."""
    weights, result = {weight.name for weight in spec.weights}, dict(tensors)
    for name, pair in stacked_pairs(spec).items():
        result[name] = torch.cat([tensors[product.args[1].name] for product in pair], -2)
    for line in spec.lines:
        for layer in layers(line.value, weights):
            result |= fold(layer, tensors)
    for node in nodes(spec):
        if node.op == "ragged_linear":
            result[stack_of(node).name] = padded_stack([tensors[w.name] for w in node.args[1:-1]])
        elif node.op == "scaled_linear" and (scales := node.args[2]).name in tensors:
            result[scales.name] = in_columns(tensors[scales.name]).view(tensors[scales.name].shape)
    return result | {ONE.name: torch.ones(1, device=next(iter(tensors.values())).device)}


def spellings(spec: Spec) -> list[tuple[bool, bool]]:
    """The values of `stack` and `fuse` that give different models."""
    weights = {weight.name for weight in spec.weights}
    fuses = any(
        any(fused_call(node, line.tensor.dtype) for node in line.value.walk())
        or any(layer.relu for layer in layers(line.value, weights))
        for line in spec.lines
    )
    stacks = (True, False) if stacked_pairs(spec) else (False,)
    return [(stack, fuse) for stack in stacks for fuse in (False, True)[: 1 + fuses]]


def torch_model(spec: Spec, stack: bool, fuse: bool) -> Model:
    """Takes `prepared` tensors. `fuse` uses the libraries' calls that have an epilogue."""
    pairs, weights = stacked_pairs(spec) if stack else {}, {weight.name for weight in spec.weights}
    halves = {node: (name, index) for name, pair in pairs.items() for index, node in enumerate(pair)}

    def translate(node: Node, line: DType) -> Compute:
        """Closures rather than a walk of the tree at each call, since torch.compile can trace those."""
        tensor, number = node.name, node.value
        if node.op == TENSOR:
            return lambda values: values[tensor]
        if node.op == NUMBER:
            return lambda values: number
        if node.reference:
            return _applied(converter(node.dtype), [translate(node.reference, node.dtype)])
        if node in halves:
            name, index = halves[node]
            stacked = Node(TENSOR, (), (), node.args[1].dtype, name=name)
            whole = Node(node.op, (node.args[0], stacked, *node.args[2:]), (), node.dtype)
            return _half(name + "=", translate(whole, line), int(pairs[name][0].shape[-1]), index)
        if layer := match_layer(node, weights):
            function = layer_function(layer, fuse)
            args: Sequence[Node] = [
                *(Node(TENSOR, (), (), line, name=name) for name in layer.names),
                *layer.operands,
            ]
        else:
            function, args = (fuse and fused_call(node, line)) or plain_call(node, line)
        return _applied(function, [translate(argument, line) for argument in args])

    def stored(value: Node, dtype: DType) -> Compute:
        compute = _applied(converter(dtype), [translate(value, dtype)])
        return _applied(torch.Tensor.contiguous, [compute]) if value.op == TRANSPOSE else compute

    outputs = [output.name for output in spec.outputs]
    needed = spec.lines_behind(outputs)
    lines = [(line.tensor.name, stored(line.value, line.tensor.dtype)) for line in needed]
    # A value is dropped after its last use, so that its memory, still in the cache, serves the next one.
    last_reader = {node.name: line.tensor.name for line in needed for node in line.value.walk()}
    dead = {
        name: [key for key, _ in lines if last_reader.get(key) == name and key not in outputs]
        for name, _ in lines
    }

    def model(tensors: Tensors) -> dict[str, Any]:
        values = dict(tensors)
        for name, compute in lines:
            values[name] = compute(values)
            values = {
                key: value for key, value in values.items() if not key.endswith("=") and key not in dead[name]
            }
        return {name: values[name] for name in outputs}

    return model


def _applied(function: Callable[..., Any], operands: Sequence[Compute]) -> Compute:
    return lambda values: function(*[operand(values) for operand in operands])


def _half(name: str, whole: Compute, columns: int, index: int) -> Compute:
    """One of a stacked pair. Their product is kept until the line ends, under a name ending in `=`."""

    def compute(values: dict[str, Any]) -> Any:
        if name not in values:
            values[name] = whole(values)
        return values[name][..., columns:] if index else values[name][..., :columns]

    return compute
