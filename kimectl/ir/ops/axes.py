"""The ops of rows.py along other axes than the last, and `cumsum` along any."""

import math
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.ir.node import Node
from kimectl.ir.ops.rows import (
    AMAX,
    ARGMAX,
    LOG_SOFTMAX,
    LOGSUMEXP,
    PROD,
    ROW_MEAN,
    SOFTMAX,
    SUM,
    Reduction,
    RowOp,
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Across(RowOp):
    """Its formula works along rows. Its node's `axes` are neighbours, which count as one such row."""

    reduces: bool = False

    def reference(self, node: Node, *arguments: Array) -> Array:
        (x,), first, stop = arguments, node.axes[0], node.axes[-1] + 1
        before, after = x.shape[:first], x.shape[stop:]
        joined = x.reshape(*before, math.prod(x.shape[first:stop]), *after)
        value = np.moveaxis(super().reference(node, np.moveaxis(joined, first, -1)), -1, first)
        if not self.reduces:
            return value.reshape(x.shape)
        return value.reshape((*before, *[1] * (len(node.shape) - len(before + after)), *after))


CUMSUM = Across("cumsum", ("x",), lambda x: x.cumsum(axis=-1), integral=True)
# For each op along the last axis, the same along others.
ACROSS = {
    op: Across(
        f"{op.name.removeprefix('row_')}_across",
        op.operands,
        op.formula,
        reduces=isinstance(op, Reduction),
        internal=True,
        integral=op.integral,
        counts=op.counts,
        never_negative=op.never_negative,
    )
    for op in (SUM, ROW_MEAN, PROD, AMAX, ARGMAX, LOGSUMEXP, SOFTMAX, LOG_SOFTMAX)
}
