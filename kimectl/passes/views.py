"""Turning reshapes, slices and permutations into ways of reading a buffer, which need no launch."""

from dataclasses import replace

from kimectl.base.sizes import Size, canonical
from kimectl.base.targets import Target
from kimectl.ir import ops
from kimectl.ir.graph import Graph, Rewriter
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.spec.model import Spec
from kimectl.spec.operands import is_stored


def resolve_views(graph: Graph, spec: Spec, target: Target) -> Graph:
    """What is computed and then viewed is stored first. A line that is only a view is dropped."""
    views: dict[Node, Node] = {}
    results = set(graph.results)

    def rule(rewriter: Rewriter, value: Node, output: Operand) -> Node:
        def resolved(node: Node) -> Node:
            return _read(rewriter, node) if isinstance(node.op, ops.FreeView) else node

        if isinstance(value.op, ops.FreeView) and not is_stored(value):
            value = ops.cast(value, output.dtype)
        value = value.substitute(views).rewrite(_round_before_view)
        value = value.rewrite(_with_flat_ids).rewrite(resolved)
        if value.source and value.dtype is output.dtype and output.buffer not in results:
            views[tensor(output)] = value
        return value

    graph = Rewriter(graph, rule).run().live()
    for output in graph.outputs:
        graph = _written_in_place(graph, output)
    return graph


def _round_before_view(node: Node) -> Node:
    """So that the value is stored in its own type, and once."""
    if node.op is ops.CAST and isinstance((view := node.args[0]).op, ops.FreeView) and not is_stored(view):
        return replace(view, args=(_round_before_view(ops.cast(view.args[0], node.dtype)),), dtype=node.dtype)
    return node


def _with_flat_ids(node: Node) -> Node:
    """Ids that are themselves looked up, in a vector, need no reshape, and so need not be stored."""

    def flat(each: Node) -> Node:
        if each.op is not ops.RESHAPE:
            return each
        (x,) = each.args
        if x.op is ops.EMBEDDING and x.args[0].shape == each.shape:
            return replace(x, shape=each.shape)
        return (
            tensor(replace(x.source, shape=each.shape)) if x.source and x.source.layout == "dense" else each
        )

    if node.op is ops.EMBEDDING and ops.is_index(ids := node.args[0].rewrite(flat)):
        return node.with_args(ids, node.args[1])
    return node


def _read(rewriter: Rewriter, view: Node) -> Node:
    assert isinstance(view.op, ops.FreeView)
    x, rank = view.args[0], len(view.args[0].shape)
    if x.op is ops.TRANSPOSE and len(x.args[0].shape) == rank:
        x = _read(rewriter, ops.PERMUTE.apply(x.args[0], *range(rank - 2), rank - 1, rank - 2))
    elif x.op is ops.CHANNELS_LAST:
        x = _read(rewriter, ops.PERMUTE.apply(x.args[0], 0, *range(2, rank), 1))
    in_place = view.op.of(view, x.source) if x.source and not x.source.quantization else None
    if x.source and x.source.quantization:  # behind a transpose
        x = Node(ops.DEQUANTIZE, (x,), x.shape, x.dtype)
    operand = in_place or view.op.of(view, rewriter.store(x).operand)
    assert operand
    return tensor(_tidied(operand))


def _tidied(operand: Operand) -> Operand:
    """An axis of size 1 has no stride of its own, and takes the one that continues the axes after it."""
    if operand.layout != "view":
        return operand
    strides: list[Size] = []
    following: Size = 1
    for extent, stride in zip(operand.shape[::-1], operand.strides[::-1], strict=True):
        strides.insert(0, following if extent == 1 else stride)
        following = canonical(("*", extent, strides[0]))
    return replace(operand, strides=tuple(strides))


def _written_in_place(graph: Graph, name: str) -> Graph:
    """An output that only reshapes a computed buffer, or names a block's last, takes that buffer's place."""
    copy = next(each for each in graph.definitions if each.name == name)
    source = copy.value.source
    if not source or source.layout != "dense" or source.dtype is not copy.output.dtype:
        return graph
    if source.role not in ("line", "scratch") or source.buffer in graph.outputs:
        return graph
    if source.buffer not in graph.buffers:  # the graph is one line of another
        return graph
    if "." not in source.buffer and graph.buffers[source.buffer].shape == source.shape:
        return graph
    kept = replace(graph, definitions=tuple(each for each in graph.definitions if each is not copy))
    return kept.with_operands(
        lambda each: replace(each, buffer=name, role="line") if each.buffer == source.buffer else each
    )
