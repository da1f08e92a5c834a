"""The parts of a spec that a library does in one call."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.ops.node import GROUPED, TENSOR, Node
from kimectl.ops.table import CONVOLUTIONS
from kimectl.spec.model import Spec


def nodes(spec: Spec) -> Iterator[Node]:
    """All that the outputs need, with the references of users' kernels."""
    for line in spec.lines_behind(output.name for output in spec.outputs):
        for node in line.value.walk():
            yield from node.reference.walk() if node.reference else (node,)


def needs_torch(spec: Spec) -> bool:
    """Whether it has products that cuBLASLt has no call for."""
    return any(node.op in CONVOLUTIONS or node.op in GROUPED for node in nodes(spec))


def pair_in(value: Node, weights: Collection[str]) -> tuple[Node, Node] | None:
    """A line's two products of one x, which people run as one with the weights stacked."""
    products = [node for node in dict.fromkeys(value.walk()) if node.op in ("linear", "grouped_linear")]
    if len(products) != 2 or not all(node.args[1].name in weights for node in products):
        return None
    keys = {(node.op, node.args[0], node.args[1].dtype, node.args[2:]) for node in products}
    return (products[0], products[1]) if len(keys) == 1 else None


@dataclass(frozen=True)
class Scaled:
    """An FP8 `linear` times two stored f32 scales: one a row and one a column, or two single ones."""

    product: Node
    x_scale: Node
    w_scale: Node

    @property
    def is_single(self) -> bool:
        return self.x_scale.is_single and self.w_scale.is_single


def match_scaled(node: Node) -> Scaled | None:
    if node.op != "mul" or len(factors := node.multiplicands()) != 3:
        return None
    product, *scales = sorted(factors, key=lambda factor: factor.op == TENSOR)
    if product.op != "linear" or not product.args[0].dtype.is_fp8 or product.shape != node.shape:
        return None
    if any(scale.op != TENSOR or scale.dtype is not DType.F32 for scale in scales):
        return None
    *rows, columns = node.shape
    for x_scale, w_scale in (scales, scales[::-1]):
        scaled = Scaled(product, x_scale, w_scale)
        if scaled.is_single or (x_scale.shape == (*rows, 1) and w_scale.shape in ((columns,), (1, columns))):
            return scaled
    return None
