"""How products become anchors: in which form, with which copies, and the layouts that they want of weights.

Every factor of an anchor is a stored tensor whose rows start on 16 bytes. Only a matmul reads a transpose.
"""

import math
from dataclasses import replace

from kimectl.base.sizes import resolve
from kimectl.base.targets import Target
from kimectl.families.sm90.config import HOPPER
from kimectl.families.stored import Stored
from kimectl.ops.node import KERNEL, TENSOR, TRANSPOSE, Node
from kimectl.planner.store import Store
from kimectl.spec.model import Spec
from kimectl.spec.rewrites import transposed


def factors(product: Node) -> tuple[Node, ...]:
    """Its matrices, without the scales or the ends that follow them."""
    return product.args[: -1 if product.op == "ragged_linear" else 2]


def _most_across(product: Node, target: Target) -> int:
    """How many operands may have rows that run across K.

    Tensor cores read 8-bit and tf32 rows only along K, but Hopper turns one tf32 operand in registers.
    """
    if product.tf32:
        return int(target == HOPPER)
    return 0 if product.args[0].dtype.bytes == 1 else 2


def canonical(node: Node, target: Target) -> Node:
    """`node`, with each plain product as a linear, but for those that spare a copy as a matmul."""
    if node.op == KERNEL:
        return node
    node = replace(node, args=tuple(canonical(argument, target) for argument in node.args))
    if node.op not in ("linear", "matmul") or len(node.args[0].shape) < 2:
        return node
    x, w = node.args[0], node.args[1] if node.op == "linear" else transposed(node.args[1])
    fixed = len(w.shape) == 2 and all(isinstance(extent, int) for extent in w.shape)
    if fixed and (not _most_across(node, target) or TRANSPOSE not in (x.op, w.op)):
        return replace(node, op="linear", args=(x, w))
    return replace(node, op="matmul", args=(x, transposed(w)))


def read_in_place(product: Node, position: int, spec: Spec, target: Target) -> Node:
    """What must be in memory for the argument at `position`: the argument, or its transpose."""
    argument = product.args[position]
    return transposed(argument) if _reads_transposed(product, position, spec, target) else argument


def _reads_transposed(product: Node, position: int, spec: Spec, target: Target) -> bool:
    if product.op != "matmul":
        return False
    a, b = product.args
    across = [a.op == TRANSPOSE, b.op != TRANSPOSE]
    # Those that cannot be read across K are copied, the smaller first.
    first, second = (math.prod(resolve(each.shape, spec.buckets[-1])) for each in (a, b))
    for side in (0, 1) if first <= second else (1, 0):
        across[side] &= sum(across) <= _most_across(product, target)
    return across[position] == (position == 0)


def weight_layout(product: Node, position: int, weight: Node, for_library: bool) -> str:
    """The layout in which `product` would like `weight`, which it reads for its argument at `position`."""
    if position >= len(factors(product)):
        return "dense"
    # cuBLASLt reads only rows.
    in_rows = product.op == "matmul" or (for_library and product.op == "linear" and weight.dtype.bytes > 1)
    if position and not in_rows and (product.tf32 or weight.dtype.bytes <= 2):
        return "stacked" if product.op == "grouped_linear" else "tiled"
    return "dense" if Stored("", weight.shape, weight.dtype, "weight").is_aligned else "padded"


def are_twins(store: Store, first: Node, second: Node) -> bool:
    """Whether one launch can compute both: they differ only in w, and lay it out alike."""

    def form(product: Node) -> tuple[object, ...]:
        x, w, *rest = product.args
        held = store.tensors[w.name] if w.op == TENSOR else Stored("", w.shape, w.dtype, "scratch")
        return product.op, product.tf32, x, w.dtype, held.is_packed, held.quantization, *rest

    return first.op in ("linear", "grouped_linear") and form(first) == form(second)


def anchor(store: Store, product: Node) -> Node:
    count = len(factors(product))
    matrices = [_factor(store, product, position) for position in range(count)]
    return replace(product, args=(*matrices, *map(store.stored, product.args[count:])))


def _factor(store: Store, product: Node, position: int) -> Node:
    argument, wanted = product.args[position], read_in_place(product, position, store.spec, store.target)
    source = wanted.args[0].name if wanted.op == TRANSPOSE and wanted.args[0].op == TENSOR else None
    # A weight is transposed once, unless the device is to hold only its small form.
    once = source and store.tensors[source].role == "weight" and not store.tensors[source].quantization
    held = store.factor(wanted, "fold" if once else "scratch")
    if _reads_transposed(product, position, store.spec, store.target):
        return Node(TRANSPOSE, (held,), argument.shape, argument.dtype)
    return held
