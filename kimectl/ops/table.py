"""Every built-in function of the spec language, one row each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from kimectl.dtypes import Array
from kimectl.ops import formulas, shapes
from kimectl.sizes import Shape


@dataclass(frozen=True)
class Op:
    """`shape` takes a node's arguments and `reference` their values: the operands, then the options."""

    name: str
    kind: Literal["elementwise", "product", "row"]
    operands: tuple[str, ...]
    shape: Callable[..., Shape]
    reference: Callable[..., Array]
    options: Mapping[str, float] = field(default_factory=dict)  # numbers, with their defaults


def _unary(name: str, reference: Callable[..., Array], **options: float) -> Op:
    return Op(name, "elementwise", ("x",), shapes.same, reference, options)


def _binary(name: str, reference: Callable[..., Array]) -> Op:
    return Op(name, "elementwise", ("a", "b"), shapes.broadcast, reference)


_ROWS = (
    _binary("add", np.add),
    _binary("sub", np.subtract),
    _binary("mul", np.multiply),
    _binary("div", np.divide),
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
    Op("linear", "product", ("x", "w"), shapes.linear, formulas.linear),
    Op("rms_norm", "row", ("x", "gamma"), shapes.normalized, formulas.rms_norm, {"eps": 1e-6}),
    Op("layer_norm", "row", ("x", "gamma", "beta"), shapes.normalized, formulas.layer_norm, {"eps": 1e-5}),
)

OPS: Mapping[str, Op] = {op.name: op for op in _ROWS}
