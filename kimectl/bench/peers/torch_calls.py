"""The PyTorch call for a node, and the nodes that are its operands."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from kimectl.base.dtypes import DType
from kimectl.base.sizes import fixed
from kimectl.bench.peers import torch_products as products
from kimectl.bench.peers.patterns import match_scaled
from kimectl.bench.peers.torch_images import affine, image_function
from kimectl.bench.peers.torch_products import torch_dtype
from kimectl.bench.peers.torch_sequences import KNOWN, has_flash_call, sequence_function
from kimectl.bench.peers.torch_windows import window_function
from kimectl.ir import ops
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand

Call = tuple[Callable[..., Any], Sequence[Node]]


def named(name: str, dtype: DType) -> Node:
    """A tensor that is prepared ahead of the calls."""
    return tensor(Operand(name, (), dtype))


ONE = named("$one", DType.F32)  # the scale of an FP8 product that has none


def _mul_no_nan(a: Any, b: Any) -> Any:
    return (a * b).masked_fill(a == 0, 0) if torch.is_tensor(a) else torch.zeros_like(b)


def _on_tensors(function: Callable[..., Any], **options: str) -> Callable[[Any, Any], Any]:
    """For a function of two operands that takes no number as its first."""
    return lambda a, b: function(a if torch.is_tensor(a) else torch.full_like(b, a), b, **options)


def _bounded(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(a, b) if torch.is_tensor(a) else function(b, a)


def _hardsigmoid(x: Any, alpha: float, beta: float) -> Any:
    return functional.hardsigmoid(x) if (alpha, beta) == (1 / 6, 0.5) else (alpha * x + beta).clamp(0, 1)


def _product(x: Any, axes: tuple[int, ...], keep: bool) -> Any:
    for axis in axes[::-1]:
        x = x.prod(axis, keep)
    return x


_ALIKE = (
    *("rsqrt", "erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("log1p", "expm1", "floor", "ceil", "round", "trunc", "sign", "isnan", "isinf"),
)
# By the names of the ops.
FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _ALIKE},
    **{name: getattr(functional, name) for name in ("hardswish", "softplus", "elu", "mish")},
    "hardsigmoid": _hardsigmoid,
    "pow": operator.pow,
    "whole_power": lambda x, exponent: x ** (int(exponent) if exponent >= 0 else exponent),
    "maximum": _bounded(torch.clamp_min),
    "minimum": _bounded(torch.clamp_max),
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "trunc_divide": _on_tensors(torch.div, rounding_mode="trunc"),
    "fmod": _on_tensors(torch.fmod),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mul_no_nan": _mul_no_nan,
    "div": operator.truediv,
    "neg": lambda x: -(x.int() if x.element_size() == 1 and not x.is_floating_point() else x),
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
    "log": torch.log,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "both": operator.and_,
    "either": operator.or_,
    "where": torch.where,
    "clamp": lambda x, low, high: torch.clamp(x, low, high if high < math.inf else None),
    "batch_norm": lambda x, mean, var, gamma, beta, eps: (x - mean) * (gamma * torch.rsqrt(var + eps)) + beta,
    "linear": functional.linear,
    "matmul": torch.matmul,
    "grouped_linear": products.grouped_linear,
    "transpose": lambda x: x.mT if x.dim() > 1 else x[:, None],
    "rms_norm": lambda x, gamma, eps: functional.rms_norm(x, x.shape[-1:], affine(gamma, x), eps),
    "layer_norm": lambda x, gamma, beta, eps: functional.layer_norm(
        x, x.shape[-1:], affine(gamma, x), affine(beta, x), eps
    ),
}
# By the ops' names, without any `_across`. Each takes x, the axes and keepdim.
ALONG_AXES: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("sum", "amax", "mean", "logsumexp")},
    "row_mean": torch.mean,
    "prod": _product,
    "argmax": lambda x, axes, keep: torch.argmax(x, axes[0], keep),
    "softmax": lambda x, axes, keep: torch.softmax(x, axes[0]),
    "log_softmax": lambda x, axes, keep: torch.log_softmax(x, axes[0]),
    "cumsum": lambda x, axes, keep: torch.cumsum(x, axes[0]),
}
_ACTIVATED = {"gelu": products.linear_gelu, "gelu_tanh": products.linear_gelu, "relu": products.linear_relu}


def stack_of(node: Node) -> Node:
    """The prepared tensor that holds a `ragged_linear`'s matrices."""
    return named(" ".join(["$stack", *(w.name for w in node.args[1:-1])]), node.dtype)


def converter(dtype: DType) -> Callable[[Any], Any]:
    """Rounds and saturates as a spec does."""
    target, low = torch_dtype(dtype), 0 if dtype is DType.U8 else -dtype.largest - (not dtype.is_float)
    if dtype is DType.BOOL or (dtype.is_float and not dtype.is_fp8):
        return lambda x: x.to(target)
    rounds, high = not dtype.is_float, dtype.largest

    def convert(x: Any) -> Any:
        if x.dtype == target:
            return x
        if not x.is_floating_point() and rounds and x.element_size() < dtype.bytes:
            return x.to(target)
        x = x.float() if x.element_size() == 1 else x
        return (x.round() if rounds else x).clamp(low, high).to(target)

    return convert


def plain_call(node: Node, line: DType) -> Call:
    """`line` is the type that stores the line."""
    if node.op is ops.CAST:
        return converter(node.dtype), node.args
    if function := sequence_function(node):
        return function, (named(KNOWN, line), *node.args)
    if scaled := match_scaled(node):
        return partial(products.fp8_linear, line), (*scaled.product.args, scaled.x_scale, scaled.w_scale)
    if biased := with_bias(node):
        return functional.linear, biased
    if node.op is ops.SCALED_LINEAR:
        return partial(products.block_scaled_linear, line), node.args
    if node.op is ops.RAGGED_LINEAR:
        return partial(products.ragged_linear, fixed(node.shape[-1])), (
            node.args[0],
            stack_of(node),
            node.args[-1],
        )
    if node.op in (ops.LINEAR, ops.MATMUL) and node.args[0].dtype.bytes == 1:
        x, w = node.args
        w = w if node.op is ops.LINEAR else Node(ops.TRANSPOSE, (w,), (), w.dtype)
        if x.dtype.is_fp8:
            return partial(products.fp8_linear, line), (x, w, ONE, ONE)
        return products.integer_linear, (x, w)
    if along := ALONG_AXES.get(node.op.name.removesuffix("_across")):
        axes, keep = node.axes or (-1,), len(node.shape) == len(node.args[0].shape)
        return lambda x: along(x, axes, keep), node.args
    if node.op.name not in FUNCTIONS:
        return image_function(node) or window_function(node), node.args
    return FUNCTIONS[node.op.name], node.args


def fused_call(node: Node, line: DType) -> Call | None:
    """A call that does more than the plain one, and may or may not be faster."""
    if has_flash_call(node) and (function := sequence_function(node, flash=True)):
        return function, (named(KNOWN, line), *node.args)
    if node.op.name in _ACTIVATED and (biased := with_bias(node.args[0])):
        return _ACTIVATED[node.op.name], biased
    if node.op is ops.LINEAR and node.args[0].dtype.bytes == 2 and line is DType.F32:
        return products.linear_to_f32, node.args
    if (
        node.op is not ops.ADD
        or node.args[1].op is not ops.TENSOR
        or node.args[0].shape != node.args[1].shape
    ):
        return None
    left, residual = node.args
    if (biased := with_bias(left)) and residual.dtype is biased[0].dtype:
        return torch.Tensor.add_, node.args
    if _is_plain_linear(left, residual.dtype) and len(node.shape) == 2:
        return products.linear_plus, (*left.args, residual)
    return None


def _is_plain_linear(node: Node, dtype: DType) -> bool:
    return node.op is ops.LINEAR and node.args[0].dtype is dtype and dtype.bytes > 1


def with_bias(node: Node) -> tuple[Node, ...] | None:
    """The x, w and b of `linear(x, w) + b`."""
    if node.op is not ops.ADD or (bias := node.args[1]).op is not ops.TENSOR:
        return None
    fits = _is_plain_linear(node.args[0], bias.dtype) and bias.shape == node.args[0].shape[-1:]
    return (*node.args[0].args, bias) if fits else None
