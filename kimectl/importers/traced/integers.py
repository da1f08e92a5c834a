"""Refusing products of integers that a line, which computes in f64, would round."""

from collections.abc import Sequence

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.graph import Value, in_order

_USUAL = 2.0**22  # the size that ids, positions and counts are taken to stay below


def refuse_huge_products(outputs: Sequence[Value]) -> None:
    """Such as a hash's, which relies on all 64 bits."""
    bounds: dict[Value, float] = {}
    for value in in_order(outputs):
        bounds[value] = bound = _bound(value, [bounds[each] for each in value.args])
        if value.dtype is DType.I64 and value.op in ("mul", "pow") and bound > DType.I64.largest:
            why = "its integers may pass 2^53, beyond which a spec rounds them"
            value.graph.unsupported(value.origin.op, value.origin.place, why)
            bounds[value] = _USUAL


def _bound(value: Value, args: list[float]) -> float:
    if (number := maths.number_of(value)) is not None:
        return abs(number)
    if value.dtype.bytes == 1:
        return value.dtype.largest + 1
    if isinstance(leaf := value.graph.leaves.get(value), np.ndarray) and leaf.dtype == np.int64 and leaf.size:
        return float(np.abs(leaf.astype(np.float64)).max())
    if value.dtype.is_float or any(each.dtype.is_float for each in value.args):
        return _USUAL
    match value.op:
        case "add" | "sub":
            return args[0] + args[1]
        case "mul":
            return args[0] * args[1]
        case "pow" if (exponent := maths.number_of(value.args[1])) is not None and exponent > 0:
            return float(min(args[0], 2.0**54) ** min(exponent, 16))
        case "remainder" | "fmod":
            return args[1]
    return max(args) if value.op in (*views.VIEWS, "cast", "concat", "where", "neg", "abs") else _USUAL
