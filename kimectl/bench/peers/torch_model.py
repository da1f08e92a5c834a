"""A spec as a PyTorch function, written as a careful user would write it."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from kimectl.dtypes import DType
from kimectl.ops.node import NUMBER, TENSOR, Node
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


def torch_model(spec: Spec, stack: bool, fuse_residual: bool) -> Callable[[Tensors], dict[str, Any]]:
    """With `stack`, the tensors must include the weights that `stacked_pairs` names."""
    pairs = stacked_pairs(spec) if stack else {}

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
        function, args = _FUNCTIONS[node.op], node.args
        if (
            node.op == "add"
            and args[0].op == "linear"
            and args[1].dtype == args[0].args[0].dtype
            and args[1].op == TENSOR
        ):
            if args[1].shape == node.shape[-1:] == args[0].shape[-1:]:
                function, args = functional.linear, (*args[0].args, args[1])
            elif fuse_residual and args[1].shape == args[0].shape and len(node.shape) == 2:
                function, args = _add_product, (*args[0].args, args[1])
        operands = [translate(argument) for argument in args]
        return lambda values: function(*[operand(values) for operand in operands])

    lines = [(line.tensor.name, _converted(translate(line.value), line.tensor.dtype)) for line in spec.lines]
    outputs = [output.name for output in spec.outputs]

    def model(tensors: Tensors) -> dict[str, Any]:
        values = dict(tensors)
        for name, compute in lines:
            values[name] = compute(values)
            values = {key: value for key, value in values.items() if not key.endswith("=")}
        return {name: values[name] for name in outputs}

    return model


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
