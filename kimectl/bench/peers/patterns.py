"""The parts of a spec that a library does in one call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.ir import ops
from kimectl.ir.graph import Definition, rounded
from kimectl.ir.node import Node, tensor
from kimectl.passes.canonicalise import simplified
from kimectl.passes.pipeline import lower
from kimectl.spec.model import Spec


def peer_lines(spec: Spec) -> list[Definition]:
    """Its lines as a careful user of a library would write them, however the spec cuts them up.

    A line that a plan fuses into its one use is written there, so that the library can fuse it too.
    """
    fused = {name for task in lower(spec).tasks for name in task.fused}
    uses = Counter(node.name for line in spec.lines for node in line.value.walk())
    inlined, lines = dict[Node, Node](), []
    for line in spec.lines:
        value = simplified(line.value.substitute(inlined))
        if line.name in fused and uses[line.name] == 1:
            # A library rounds each op to its operands' type anyway.
            alike = {operand.dtype for operand in value.operands} == {line.output.dtype}
            inlined[tensor(line.output)] = value if alike else rounded(value, line.output)
        else:
            lines.append(replace(line, values=(value,)))
    return lines


def nodes(lines: Iterable[Definition]) -> Iterator[Node]:
    """With the references of users' kernels."""
    for line in lines:
        for node in line.value.walk():
            yield from node.reference.walk() if node.reference else (node,)


def needs_torch(spec: Spec) -> bool:
    """Whether it has products that cuBLASLt has no call for."""
    return any(
        isinstance(node.op, ops.Convolution | ops.Grouped | ops.CacheOp) or node.op is ops.ATTENTION
        for node in nodes(spec.lines)
    )


def beyond_torch(spec: Spec) -> str:
    """Why PyTorch is no peer for it, if it is none."""
    found = {node.op for node in nodes(spec.lines)}
    if ops.APPEND in found:
        return "it has no call for attention over a paged cache"
    if ops.PYTHON in found:
        return "a kernel's reference is a Python function; race your own with --against FILE.py:NAME"
    if ops.SAMPLE in found:
        return "it cannot draw the ids that `sample` draws"
    if ops.COMBINE in found:
        return "it has no call for `experts`; write the products with grouped_linear to compare them"
    return "this peer keeps no state between calls" if spec.state else ""


def stackable(lines: Iterable[Definition]) -> list[tuple[Node, ...]]:
    """The sets of products of one x, each of which people run as one with the weights stacked."""
    sets: defaultdict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in dict.fromkeys(nodes(lines)):
        if node.op in (ops.LINEAR, ops.GROUPED_LINEAR) and is_weight(w := node.args[1]):
            sets[node.op, node.args[0], w.dtype, node.args[2:]].append(node)
    return [tuple(products) for products in sets.values() if len(products) > 1]


def is_weight(node: Node) -> bool:
    return node.op is ops.TENSOR and node.operand.role == "weight"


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
    if node.op is not ops.MUL or len(factors := ops.multiplicands(node)) != 3:
        return None
    product, *scales = sorted(factors, key=lambda factor: factor.op is ops.TENSOR)
    if product.op is not ops.LINEAR or not product.args[0].dtype.is_fp8 or product.shape != node.shape:
        return None
    if any(scale.op is not ops.TENSOR or scale.dtype is not DType.F32 for scale in scales):
        return None
    *rows, columns = node.shape
    for x_scale, w_scale in (scales, scales[::-1]):
        scaled = Scaled(product, x_scale, w_scale)
        if scaled.is_single or (x_scale.shape == (*rows, 1) and w_scale.shape in ((columns,), (1, columns))):
            return scaled
    return None
