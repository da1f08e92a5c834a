"""The passes' rules for products of matrices: their form, their copies, and the layouts that they want.

A kernel reads each factor from memory, in rows that start on 16 bytes. Only a matmul reads a transpose.
"""

import math
from dataclasses import replace

from kimectl.base.sizes import resolve
from kimectl.base.targets import Target
from kimectl.families.sm90.config import HOPPER
from kimectl.ir import ops
from kimectl.ir.graph import Rewriter
from kimectl.ir.node import Node
from kimectl.ir.operand import Layout, Operand
from kimectl.ir.ops import transposed
from kimectl.spec.model import Spec


def _most_across(product: Node, target: Target) -> int:
    """How many operands may have rows that run across K.

    Tensor cores read 8-bit and tf32 rows only along K, but Hopper turns one tf32 operand in registers.
    """
    if product.tf32:
        return int(target == HOPPER)
    return 0 if product.args[0].dtype.bytes == 1 else 2


def plain_form(node: Node, target: Target) -> Node:
    """A plain product as a linear, unless as a matmul it spares a copy."""
    if node.op not in (ops.LINEAR, ops.MATMUL) or len(node.args[0].shape) < 2:
        return node
    x, w = node.args[0], node.args[1] if node.op is ops.LINEAR else transposed(node.args[1])
    fixed = len(w.shape) == 2 and all(isinstance(extent, int) for extent in w.shape)
    if fixed and (not _most_across(node, target) or ops.TRANSPOSE not in (x.op, w.op)):
        return replace(node, op=ops.LINEAR, args=(x, w))
    return replace(node, op=ops.MATMUL, args=(x, transposed(w)))


def read_in_place(product: Node, position: int, spec: Spec, target: Target) -> Node:
    """What must be in memory for the argument at `position`: the argument, or its transpose."""
    argument = product.args[position]
    return transposed(argument) if _reads_transposed(product, position, spec, target) else argument


def _reads_transposed(product: Node, position: int, spec: Spec, target: Target) -> bool:
    if product.op is not ops.MATMUL:
        return False
    a, b = product.args
    across = [a.op is ops.TRANSPOSE, b.op is not ops.TRANSPOSE]
    # Those that cannot be read across K are copied, the smaller first.
    first, second = (math.prod(resolve(each.shape, spec.buckets[-1])) for each in (a, b))
    for side in (0, 1) if first <= second else (1, 0):
        across[side] &= sum(across) <= _most_across(product, target)
    return across[position] == (position == 0)


def weight_layout(product: Node, position: int, weight: Node, for_library: bool) -> Layout:
    """The layout in which `product` would like `weight`, which it reads for its argument at `position`."""
    if position >= len(ops.factors(product)):
        return "dense"
    # cuBLASLt reads only rows.
    in_rows = product.op is ops.MATMUL or (
        for_library and product.op is ops.LINEAR and weight.dtype.bytes > 1
    )
    if position and not in_rows and (product.tf32 or weight.dtype.bytes <= 2):
        return "stacked" if product.op is ops.GROUPED_LINEAR else "tiled"
    return "dense" if Operand("", weight.shape, weight.dtype).is_aligned else "padded"


def legal(rewriter: Rewriter, product: Node, spec: Spec, target: Target) -> Node:
    """`product`, over stored tensors that its kernel can read."""

    def factor(position: int, argument: Node) -> Node:
        read = read_in_place(product, position, spec, target)
        held = read if _is_read_as_view(product, read) else aligned(rewriter, read)
        if _reads_transposed(product, position, spec, target):
            return Node(ops.TRANSPOSE, (held,), argument.shape, argument.dtype)
        return held

    matrices = [factor(*each) for each in enumerate(ops.factors(product))]
    return product.with_args(*matrices, *map(rewriter.store, product.args[len(matrices) :]))


def _is_read_as_view(product: Node, factor: Node) -> bool:
    """Only a plain linear can start inside a buffer, or skip between its rows."""
    plain = product.op is ops.LINEAR and not any(each.quantization for each in product.operands)
    return plain and bool((view := factor.source) and view.layout == "view" and view.is_aligned)


def aligned(rewriter: Rewriter, node: Node) -> Node:
    """A tensor that holds `node`, with longer rows if its own would not start on 16 bytes."""
    held = (
        node.source if node.source and node.source.layout != "view" else Operand("", node.shape, node.dtype)
    )
    return rewriter.store(node, "dense" if held.is_aligned else "padded")
