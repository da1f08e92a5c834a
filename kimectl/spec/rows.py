"""Whether rows along a bucketed dim are independent, so that sequences can run as one or stay unbound."""

from collections.abc import Iterator

from kimectl.base.sizes import canonical, evaluate, format_shape, names_in, product
from kimectl.ir import ops
from kimectl.ir.node import Node, Standalone
from kimectl.spec.model import Spec

_MANY_LAUNCHES, _COPIED_SHARE = 16, 1 / 8


def row_dependence(spec: Spec, dim: str) -> str:
    """Why an entry along `dim` may not give the same result in other company. Empty if it provably does."""
    if spec.graph.versions:
        return "it has state, which each call changes"
    for line in spec.lines:
        if any(_mixes(node, dim) for node in _nodes(line.value)):
            return f"the line '{line.name}' makes its rows depend on each other or on their order"
    for output in spec.outputs:
        if dim in output.shape[1:]:
            return f"the output '{output.name}' does not have it as its first axis"
    return ""


def device_sizes_fault(spec: Spec) -> str:
    """Launches bound at a bucket's sizes must give the true rows their values, whatever the others hold."""
    for line in spec.lines:
        for node in _nodes(line.value):
            cause = ""
            if node.op is ops.PYTHON and any(_mixes(node, dim) for dim in spec.dims):
                cause = "has a Python reference, which cannot show that its rows are independent"
            elif any(map(names_in, node.shape[1:])) or (node.shape and isinstance(node.shape[0], tuple)):
                cause = (
                    f"has the shape {format_shape(node.shape)}, but a bucketed dim can only be a first axis"
                )
            elif dim := next((dim for dim in spec.dims if _mixes(node, dim) and not _reads_sizes(node)), ""):
                cause = f"makes the rows along '{dim}' depend on each other, other than through ends="
            if cause:
                return (
                    f"{line.place}: with `device_sizes: true`, the line '{line.name}' cannot run: it {cause}"
                )
    return ""


def gains_from_device_sizes(spec: Spec) -> bool:
    """Whether it has many launches to bind, little to copy, and kernels that skip the rows past a call's."""
    nodes = [node for line in spec.lines for node in line.value.walk()]
    heavy = [node for node in nodes if isinstance(node.op, ops.Product | ops.RowOp | Standalone)]
    if len(heavy) < _MANY_LAUNCHES or spec.cublaslt or spec.kernels or any(node.window for node in nodes):
        return False
    products = (node for node in heavy if isinstance(node.op, ops.Product))
    if any(node.args[0].dtype.bytes > 2 or len(node.args[1].shape) > 2 for node in products):
        return False
    dims = {**spec.buckets[-1], **spec.state_dims}
    copied = sum(each.bytes(dims) for each in (*spec.inputs, *spec.outputs))
    computed = sum(evaluate(product((*node.shape, spec.dtype.bytes)), dims) for node in heavy)
    return copied <= _COPIED_SHARE * computed and not device_sizes_fault(spec)


def _reads_sizes(node: Node) -> bool:
    """Whether its kernel, which reads the true sizes, looks at no row past them."""
    is_packed = node.op is ops.ATTENTION and "ends" in node.options.extras
    if node.op is ops.ARANGE:
        return not any(map(names_in, ops.starts(node)))
    return is_packed or isinstance(node.op, ops.Pooling | ops.CacheOp) or node.op is ops.EMBEDDING


def _nodes(root: Node) -> Iterator[Node]:
    """A user's kernel is known by its reference, and `experts` by its last step and its operands."""
    yield from _nodes(root.reference) if root.reference else (root,)
    for argument in _given_to_experts(root) if root.op is ops.COMBINE else root.args:
        yield from _nodes(argument)


def _given_to_experts(node: Node) -> Iterator[Node]:
    for place, argument in enumerate(node.args):
        is_given = isinstance(node.op, ops.Choosing) or (
            place == 1 and node.op in (ops.SORTED_ROWS, ops.GROUPED_LINEAR)
        )
        yield from (argument,) if is_given else _given_to_experts(argument)


def _mixes(node: Node, dim: str) -> bool:
    """An op either carries the dim as one axis from its operands to its result, or combines along it."""
    if node.shape.count(dim) > 1 or any(dim in names_in(each) for each in node.shape if each != dim):
        return True
    carriers = [each for each in node.args if any(dim in names_in(extent) for extent in each.shape)]
    if node.op is ops.PYTHON:
        return bool(carriers) or dim in node.shape
    if not carriers:
        return node.op in (ops.ARANGE, ops.SLICE) and (dim in node.shape or _starts_by(node, dim))
    if dim not in node.shape or isinstance(node.op, ops.Grouped | ops.Pooling | ops.CacheOp):
        return True
    if node.op is ops.RESHAPE:
        before = (
            shape[: shape.index(dim)] if dim in shape else (0,) for shape in (node.shape, carriers[0].shape)
        )
        return len({canonical(product(each)) for each in before}) > 1
    if node.op is ops.SLICE:
        axis = node.shape.index(dim)
        return carriers[0].shape[axis] != dim or _starts_by(node, dim)
    if node.op is ops.ATTENTION:
        return "ends" in node.options.extras or any(dim in each.shape[-3:] for each in carriers)
    if isinstance(node.op, ops.Across | ops.Remap) or node.op is ops.GATHER:
        return any(node.args[0].shape[axis] == dim for axis in node.axes)
    return (node.op in (ops.SOFTMAX, ops.LOG_SOFTMAX) and node.shape[-1] == dim) or (
        node.op is ops.EMBEDDING and node.args[1] in carriers
    )


def _starts_by(node: Node, dim: str) -> bool:
    return any(dim in names_in(start) for start in ops.starts(node))
