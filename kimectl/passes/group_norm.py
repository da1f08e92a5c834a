"""The passes' rule for `group_norm`: two launches for its statistics, and then only elementwise work."""

from dataclasses import replace

from kimectl.base.sizes import ceil_div, fixed
from kimectl.ir import ops
from kimectl.ir.graph import Rewriter
from kimectl.ir.node import Node, tensor
from kimectl.ir.ops.groups import PART_PIXELS


def legal(rewriter: Rewriter, norm: Node) -> Node:
    x, (gamma, beta, eps) = rewriter.store(norm.args[0]), norm.args[1:]
    batch, channels, spatial = x.shape[0], fixed(x.shape[-1]), len(x.shape) - 2
    count = ceil_div(norm.options.pixels, PART_PIXELS)
    parts = rewriter.store(Node(ops.GROUP_PARTS, (x,), (batch, count, 2, channels), norm.dtype))
    both = rewriter.store(
        replace(norm, op=ops.GROUP_STATISTICS, args=(parts, eps), shape=(batch, 2, channels))
    )
    shape, strides = (batch, *[1] * spatial, channels), (2 * channels, *[channels] * spatial, 1)
    mean, scale = (
        tensor(replace(both.operand, shape=shape, layout="view", strides=strides, offset=offset))
        for offset in (0, channels)
    )
    for op, other in (ops.SUB, mean), (ops.MUL, scale), (ops.MUL, gamma), (ops.ADD, beta):
        if other.op is not ops.NUMBER:
            x = Node(op, (x, other), norm.shape, norm.dtype)
    return x
