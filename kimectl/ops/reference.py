"""The value of an expression tree, computed with NumPy."""

from collections.abc import Mapping

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.ops.formulas import transpose
from kimectl.ops.node import NUMBER, TENSOR, TRANSPOSE, Node
from kimectl.ops.rounding import round_to
from kimectl.ops.table import OPS, REDUCTIONS


def evaluate(node: Node, tensors: Mapping[str, Array]) -> Array:
    """`node` in float64. Only casts and the outputs of users' kernels are rounded."""
    with np.errstate(all="ignore"):
        return np.asarray(_stored(node, tensors), np.float64)


def _stored(node: Node, tensors: Mapping[str, Array]) -> Array:
    """`node` in its stored type where it has one, so that a product can widen it piece by piece."""
    if node.op == TENSOR:
        if node.name not in tensors:
            raise InputError(f"the tensor '{node.name}' has no value")
        return np.asarray(tensors[node.name])
    if node.op == NUMBER:
        return np.asarray(node.value)
    if node.reference is not None:
        return round_to(_stored(node.reference, tensors), node.dtype)
    if node.op == "cast":
        return round_to(_stored(node.args[0], tensors), node.dtype)
    if node.op == TRANSPOSE:
        return transpose(_stored(node.args[0], tensors))
    op = OPS[node.op]
    if op.kind == "window":
        return op.reference(node, *(evaluate(argument, tensors) for argument in node.args))
    value_of = _stored if op.kind == "product" else evaluate
    value = np.asarray(op.reference(*(value_of(argument, tensors) for argument in node.args)))
    return value[..., 0] if op.name in REDUCTIONS and value.ndim > len(node.shape) else value
