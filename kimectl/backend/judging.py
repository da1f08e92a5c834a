"""Which nodes of a graph of ATen ops a plan can compute, and why it cannot the others."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch

from kimectl.backend.nodes import (
    SYMBOLIC,
    Node,
    argument,
    dense_order,
    example,
    is_pick,
    is_random,
    subgraph,
    symbol_of,
    symbols_in,
    tensors_of,
    traced_size,
)
from kimectl.importers.exported.graphs import op_name, refusals

_SIZE_READERS = ("aten.sym_size", "aten.sym_numel")
# Each is seeded by its schema, but draws nothing unless it has dropout, which counts as training.
_ATTENTION = "scaled_dot_product"


class Judged:
    """It also rewrites the graph, so that no size is read from a tensor that a plan might never store."""

    def __init__(self, graph: Any) -> None:
        given = [node for node in graph.nodes if node.op == "placeholder"]
        # The inputs that give each symbol its size.
        self.sizes = {
            symbol_of(example(node)): node for node in given if symbol_of(example(node)) is not None
        }
        self._compute_sizes(graph)
        graph.eliminate_dead_code(lambda node: not is_pure(node))
        tensors = [each for node in graph.nodes for each in tensors_of(example(node))]
        self._device_type = "cuda" if any(each.device.type == "cuda" for each in tensors) else "cpu"
        self.scalars: set[Node] = set()  # Python's numbers that follow from the sizes alone
        self.numbers: set[Node] = set()  # tensors of no axes on the host, as Dynamo makes of floats
        self.refused: dict[Node, str] = {}
        candidates = []
        for node in graph.nodes:
            self._classify(node)
            if node.op == "call_function" and node not in self.scalars:
                if why := self._obstacle(node):
                    self.refused[node] = why
                else:
                    candidates.append(node)
        self.refused |= _without_translation(candidates)
        self.accepted = {node for node in candidates if node not in self.refused}

    def _compute_sizes(self, graph: Any) -> None:
        for node in graph.nodes:
            if op_name(node) in _SIZE_READERS and isinstance(size := example(node), torch.SymInt):
                symbols = sorted(symbols_in(size), key=str)
                if all(symbol in self.sizes for symbol in symbols):
                    node.target = _size_function(size.node.expr, symbols)
                    node.args, node.kwargs = tuple(self.sizes[symbol] for symbol in symbols), {}

    def _classify(self, node: Node) -> None:
        value, reads = example(node), node.all_input_nodes
        if isinstance(value, (*SYMBOLIC, int, float)):
            is_known = traced_size(value) is not None and symbols_in(value) <= self.sizes.keys()
            if is_known and (node.op == "placeholder" or is_pure(node)) and self.scalars.issuperset(reads):
                self.scalars.add(node)
        elif torch.is_tensor(value) and value.device.type == "cpu" and value.dim() == 0:
            is_given = node.op != "call_function"
            follows = bool(reads) and all(each in self.numbers or each in self.scalars for each in reads)
            is_wrapped = op_name(node) == "aten.scalar_tensor" and value.dtype.itemsize == 8
            if is_given or is_wrapped or follows or self._device_type != "cpu":
                self.numbers.add(node)

    def _obstacle(self, node: Node) -> str:
        """What keeps it out of a plan, whether or not a spec has its op."""
        if is_pick(node):
            source = node.args[0]
            return self.refused.get(source, "" if source.op == "call_function" else "it unpacks an input")
        if not op_name(node).startswith("aten."):
            return "it is arithmetic on a number" if node in self.numbers else "it is not one of ATen's ops"
        if is_random(node.target) and _ATTENTION not in op_name(node):
            return "it is random"
        if node in self.numbers:
            return "it is arithmetic on a number"
        results = tensors_of(example(node))[:1]
        read = [each for each in node.all_input_nodes if each not in self.scalars]
        if not results or not all(torch.is_tensor(example(each)) for each in read):
            return "it gives or reads something other than tensors"
        tensors = results + [example(each) for each in read if each not in self.numbers]
        if len({each.device for each in tensors}) > 1:
            return "it moves values between devices"
        if results[0].device.type != self._device_type:
            return f"its tensors are on {results[0].device}"
        if any(each.layout != torch.strided or each.is_neg() for each in tensors):
            return "a tensor of it is sparse, or holds its values negated"
        if not symbols_in([example(node), *tensors]) <= self.sizes.keys():
            return "a size depends on a tensor's values"
        if 0 in map(traced_size, results[0].shape):
            return "its result is empty"
        if not is_view(node) and (
            dense_order(results[0]) is None or traced_size(results[0].storage_offset())
        ):
            return "its result is not dense"
        return ""


def is_view(node: Node) -> bool:
    if is_pick(node):
        return is_view(node.args[0])
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(each.alias_info for each in schema.returns)


def is_pure(node: Node) -> bool:
    """Whether it may be dropped when it has no reader, and be moved past any other node."""
    if node.op != "call_function":
        return bool(node.op == "get_attr")
    if not hasattr(node.target, "_schema"):
        return is_pick(node) or isinstance(example(node), SYMBOLIC)
    is_seeded = is_random(node.target) and _ATTENTION not in op_name(node)
    is_known = op_name(node).startswith(("aten.", "prims.")) and bool(node.target._schema.returns)
    return is_known and not is_seeded and not node.is_impure()


def _size_function(formula: Any, symbols: Sequence[Any]) -> Any:
    @lru_cache(maxsize=4096)
    def evaluated(sizes: tuple[int, ...]) -> int:
        return int(formula.xreplace(dict(zip(symbols, sizes, strict=True))))

    def size_of(*sizes: int) -> int:
        return evaluated(sizes)

    return size_of


def _without_translation(nodes: Sequence[Node]) -> dict[Node, str]:
    """Judged at the traced sizes, since a plan can be built for one size where it cannot for a range."""
    own = set(nodes)
    inputs = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in own)
    module, copies = subgraph(list(inputs), nodes, [node for node in nodes if torch.is_tensor(example(node))])
    for copy in copies.values():
        copy.meta["val"] = _as_traced(example(copy))
    found = {
        copy: "it reads a tensor that a spec cannot hold" if why == "an argument was refused" else why
        for copy, why in refusals(module).items()
    }
    return {node: found[copies[node]] for node in nodes if copies[node] in found}


def _as_traced(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_traced(each) for each in value]
    if torch.is_tensor(value):
        return torch.empty(list(map(traced_size, value.shape)), dtype=value.dtype, device="meta")
    return traced_size(value)


def training_op(nodes: Iterable[Node]) -> Node | None:
    """The first that shows a module to be in training mode: dropout, or an update of running statistics."""
    for node in nodes:
        name, callers = op_name(node), str(node.meta.get("source_fn_stack") or "").lower()
        if "batch_norm" in name and argument(node, "running_mean") is not None:
            if argument(node, "training") or "with_update" in name:
                return node
        elif "dropout" in name:
            if argument(node, "train") is not False and argument(node, "p"):
                return node
        elif argument(node, "dropout_p") or ("bernoulli" in name and "dropout" in callers):
            return node
    return None
