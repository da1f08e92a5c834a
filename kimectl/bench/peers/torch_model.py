"""A spec as a PyTorch function, written as a careful user would write it."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from kimectl.bench.peers.torch_windows import (
    Layer,
    fold,
    layer_function,
    layers,
    match_layer,
    window_function,
)
from kimectl.dtypes import DType
from kimectl.ops.node import NUMBER, TENSOR, Node
from kimectl.ops.table import OPS
from kimectl.spec.model import Spec

Tensors = Mapping[str, Any]
Compute = Callable[[dict[str, Any]], Any]

_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "clamp": lambda x, low, high: torch.clamp(x, low, high if high < math.inf else None),
    "batch_norm": lambda x, mean, var, gamma, beta, eps: (x - mean) * (gamma * torch.rsqrt(var + eps)) + beta,
    "linear": functional.linear,
    "rms_norm": lambda x, gamma, eps: functional.rms_norm(x, gamma.shape, gamma.to(x.dtype), eps),
    "layer_norm": lambda x, gamma, beta, eps: functional.layer_norm(
        x, gamma.shape, gamma.to(x.dtype), beta.to(x.dtype), eps
    ),
}


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy.name)


def stacked_pairs(spec: Spec) -> dict[str, tuple[Node, Node]]:
    """Pairs of products of one x, by the name of the stacked weight that makes them one."""
    weights, pairs = {weight.name for weight in spec.weights}, {}
    for line in spec.lines:
        products = [node for node in dict.fromkeys(line.value.walk()) if node.op == "linear"]
        if len(products) == 2 and all(node.args[1].name in weights for node in products):
            first, second = products
            if first.args[0] == second.args[0]:
                pairs[f"{first.args[1].name}+{second.args[1].name}"] = (first, second)
    return pairs


def prepared(spec: Spec, tensors: Tensors) -> dict[str, Any]:
    """`tensors`, and what a model needs that is made from the weights alone."""
    weights, result = {weight.name for weight in spec.weights}, dict(tensors)
    for name, pair in stacked_pairs(spec).items():
        result[name] = torch.cat([tensors[product.args[1].name] for product in pair])
    for line in spec.lines:
        for layer in layers(line.value, weights):
            result |= fold(layer, tensors)
    return result


def torch_model(spec: Spec, stack: bool, fuse: bool) -> Callable[[Tensors], dict[str, Any]]:
    """Takes `prepared` tensors. `fuse` uses addmm for residuals, and cuDNN's fused calls for relu."""
    pairs, weights = stacked_pairs(spec) if stack else {}, {weight.name for weight in spec.weights}

    def translate(node: Node) -> Compute:
        """Closures rather than a walk of the tree at each call, since torch.compile can trace those."""
        tensor, number = node.name, node.value
        if node.op == TENSOR:
            return lambda values: values[tensor]
        if node.op == NUMBER:
            return lambda values: number
        if node.reference:
            return _converted(translate(node.reference), node.dtype)
        if node.op == "cast":
            return _converted(translate(node.args[0]), node.dtype)
        for name, pair in pairs.items():
            if node in pair:
                return _half(name, translate(node.args[0]), int(pair[0].shape[-1]), pair.index(node))
        if layer := match_layer(node, weights):
            return _layer(layer, fuse, [translate(operand) for operand in layer.operands])
        function = window_function(node) if OPS[node.op].kind == "window" else _FUNCTIONS[node.op]
        args = node.args
        if (
            node.op == "add"
            and args[0].op == "linear"
            and args[1].dtype == args[0].args[0].dtype
            and args[1].op == TENSOR
        ):
            if args[1].shape == node.shape[-1:] == args[0].shape[-1:]:
                function, args = functional.linear, (*args[0].args, args[1])
            elif fuse and args[1].shape == args[0].shape and len(node.shape) == 2:
                function, args = _add_product, (*args[0].args, args[1])
        operands = [translate(argument) for argument in args]
        return lambda values: function(*[operand(values) for operand in operands])

    lines = [(line.tensor.name, _converted(translate(line.value), line.tensor.dtype)) for line in spec.lines]
    outputs = [output.name for output in spec.outputs]
    # A value is dropped after its last use, so that its memory, still in the cache, serves the next one.
    last_reader = {node.name: line.tensor.name for line in spec.lines for node in line.value.walk()}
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


def _layer(layer: Layer, fuse: bool, operands: list[Compute]) -> Compute:
    function, (w, bias) = layer_function(layer, fuse), layer.names
    return lambda values: function(values[w], values[bias], *[operand(values) for operand in operands])


def _add_product(x: Any, w: Any, residual: Any) -> Any:
    return torch.addmm(residual, x, w.T)


def _converted(compute: Compute, dtype: DType) -> Compute:
    target = torch_dtype(dtype)
    return lambda values: compute(values).to(target)


def _half(name: str, x: Compute, columns: int, index: int) -> Compute:
    """One of a stacked pair. Their product is kept until the line ends, under a name ending in `=`."""

    def compute(values: dict[str, Any]) -> Any:
        if name + "=" not in values:
            values[name + "="] = functional.linear(x(values), values[name])
        return values[name + "="][..., columns:] if index else values[name + "="][..., :columns]

    return compute
