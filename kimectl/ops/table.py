"""Every built-in function of the spec language, one row each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.ops import formulas, geometry, products, shapes, windows
from kimectl.ops.node import CHANNELS_LAST, KERNEL, NUMBER, TENSOR, TRANSPOSE, Node


@dataclass(frozen=True)
class Op:
    """`shape` takes a node's arguments and `reference` their values: the operands, then the options.

    For the kind "window", `shape` takes the operands and `integers` and gives a `Geometry`, and
    `reference` takes the node and then the operands' values.
    """

    name: str
    kind: Literal["elementwise", "product", "row", "window"]
    operands: tuple[str, ...]
    shape: Callable[..., Any]
    reference: Callable[..., Array]
    options: Mapping[str, float] = field(default_factory=dict)  # numbers, with their defaults
    integers: tuple[str, ...] = ()  # options that are a whole number or a list of them
    required: int = 0  # how many of `integers` have no default


def _unary(name: str, reference: Callable[..., Array], **options: float) -> Op:
    return Op(name, "elementwise", ("x",), shapes.same, reference, options)


def _binary(name: str, reference: Callable[..., Array]) -> Op:
    return Op(name, "elementwise", ("a", "b"), shapes.broadcast, reference)


def _convolutions(rank: int) -> tuple[Op, ...]:
    options = ("stride", "padding", "dilation", "groups")
    forms: tuple[tuple[str, tuple[str, str], Callable[..., Any], Callable[..., Array]], ...] = (
        ("", ("x", "w"), geometry.convolution, windows.convolution),
        ("_dgrad", ("dy", "w"), geometry.data_gradient, windows.data_gradient),
        ("_wgrad", ("x", "dy"), geometry.weight_gradient, windows.weight_gradient),
    )
    return tuple(
        Op(
            f"conv{rank}d{suffix}",
            "window",
            operands,
            partial(rule, rank),
            reference,
            integers=(*options, "size") if suffix else options,
        )
        for suffix, operands, rule, reference in forms
    )


_CONVOLUTIONS = (*_convolutions(1), *_convolutions(2), *_convolutions(3))
_ROWS = (
    _binary("add", np.add),
    _binary("sub", np.subtract),
    _binary("mul", np.multiply),
    _binary("div", np.divide),
    _binary("mul_no_nan", formulas.mul_no_nan),
    _unary("neg", np.negative),
    _unary("relu", formulas.relu),
    _unary("leaky_relu", formulas.leaky_relu, negative_slope=0.01),
    _unary("gelu", formulas.gelu),
    _unary("gelu_tanh", formulas.gelu_tanh),
    _unary("silu", formulas.silu),
    _unary("sigmoid", formulas.sigmoid),
    _unary("tanh", np.tanh),
    _unary("exp", np.exp),
    _unary("sqrt", np.sqrt),
    _unary("abs", np.abs),
    # The target of a cast is its node's dtype, so the rounding is done where nodes are evaluated.
    _unary("cast", np.asarray),
    Op("clamp", "elementwise", ("x",), shapes.clamp, np.clip, {"min": -math.inf, "max": math.inf}),
    Op(
        "batch_norm",
        "elementwise",
        ("x", "mean", "var", "gamma", "beta"),
        shapes.normalized,
        formulas.batch_norm,
        {"eps": 1e-5},
    ),
    Op("linear", "product", ("x", "w"), shapes.linear, products.linear),
    Op("matmul", "product", ("a", "b"), shapes.matmul, products.matmul),
    Op(
        "scaled_linear",
        "product",
        ("x", "w", "x_scale", "w_scale"),
        shapes.scaled_linear,
        products.scaled_linear,
    ),
    Op("grouped_linear", "product", ("x", "w", "ends"), shapes.grouped_linear, products.grouped_linear),
    # A `grouped_linear` that is given a list. Its node has the list's matrices in place of w.
    Op("ragged_linear", "product", ("x", "w", "ends"), shapes.ragged_linear, products.ragged_linear),
    Op("softmax", "row", ("x",), shapes.along_rows, formulas.softmax),
    Op("sum", "row", ("x",), shapes.reduced, formulas.row_sum),
    Op("amax", "row", ("x",), shapes.reduced, formulas.row_max),
    # A `mean` along the last axis alone.
    Op("row_mean", "row", ("x",), shapes.reduced, formulas.row_mean),
    Op("rms_norm", "row", ("x", "gamma"), shapes.normalized, formulas.rms_norm, {"eps": 1e-6}),
    Op("layer_norm", "row", ("x", "gamma", "beta"), shapes.normalized, formulas.layer_norm, {"eps": 1e-5}),
    *_CONVOLUTIONS,
    Op(
        "max_pool2d",
        "window",
        ("x",),
        geometry.pooling,
        windows.max_pool,
        integers=("kernel", "stride", "padding"),
        required=1,
    ),
    Op("mean", "window", ("x",), geometry.mean, windows.mean, integers=("axis",)),
    Op(CHANNELS_LAST, "window", ("x",), geometry.channels_last, windows.channels_last),
    Op(TRANSPOSE, "window", ("x",), geometry.transpose, formulas.transpose),
)

OPS: Mapping[str, Op] = {op.name: op for op in _ROWS}
# The ops that the checker makes, and that lines cannot call by name.
INTERNAL = frozenset((CHANNELS_LAST, TRANSPOSE, "ragged_linear", "row_mean"))
# The row ops that give one value a row. With `keepdims`, the node's shape ends in a 1 in place of the axis.
REDUCTIONS = frozenset(("sum", "amax", "row_mean"))
# The names of the forward convolutions and of their gradients.
CONVOLUTIONS = frozenset(op.name for op in _CONVOLUTIONS)
# The ops that give integers when they are given integers.
INTEGER_OPS = frozenset(
    ("add", "sub", "mul", "mul_no_nan", "neg", "abs", "relu", "clamp", "sum", "amax", "max_pool2d")
) | {"linear", "matmul", "grouped_linear", "ragged_linear", TRANSPOSE, CHANNELS_LAST}


def is_integral(node: Node) -> bool:
    """Whether no step on the way to its value has a fraction to round."""
    if node.op == NUMBER:
        return node.value.is_integer() or math.isinf(node.value)  # as clamp's open end is
    if node.op == TENSOR:
        return not node.dtype.is_float
    if node.op in ("cast", KERNEL):
        return not node.dtype.is_float and is_integral(node.reference or node.args[0])
    return node.op in INTEGER_OPS and all(map(is_integral, node.args))
