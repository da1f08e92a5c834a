"""Cutting a graph of ATen ops into runs for plans, with PyTorch's ops between them.

No op writes to a tensor, so ops may be reordered. Each gets a stage: PyTorch's are even, and a plan's odd. A
view has none. It is repeated wherever it is read, so a plan stores only what its ops compute, and a view that
leaves a plan is PyTorch's own view of that.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kimectl.backend.building import Run
from kimectl.backend.judging import Judged, is_pure, is_view
from kimectl.backend.nodes import (
    Node,
    described,
    example,
    has_plain_axes,
    is_pick,
    subgraph,
    symbols_in,
    tensors_of,
)
from kimectl.backend.options import Options
from kimectl.backend.report import GraphReport, PlanReport
from kimectl.backend.segment import Segment
from kimectl.importers.exported.graphs import op_name

_HEAVY = ("mm", "mv", "matmul", "linear", "convolution", "attention", "attention_for_cpu")


def partitioned(module: Any, options: Options, report: GraphReport) -> Any:
    """A module that gives the same results."""
    cut = _Cut(module.graph, options.min_ops)
    graph, made = torch.fx.Graph(), dict[Node, Node]()

    def value(node: Node) -> Node:
        if node not in made:  # a view, or one of several results
            made[node] = graph.node_copy(node, value)
        return made[node]

    for node in module.graph.nodes:
        if node.op == "placeholder":
            value(node)
    for step in cut.steps():
        if isinstance(step, list):
            run, inputs, outputs = cut.extracted(step)
            report.runs.append(plan := PlanReport([described(node) for node in step], str(run.device)))
            call = graph.call_function(_as_function(Segment(run, options, plan)), tuple(map(value, inputs)))
            for index, node in enumerate(outputs):
                made[node] = graph.call_function(operator.getitem, (call, index))
        else:
            value(step)
    refused = ((node, cut.refused.get(node)) for node in module.graph.nodes)
    report.left = [described(node, why) for node, why in refused if why and _does_work(node)]
    return torch.fx.GraphModule(module, graph)


def _does_work(node: Node) -> bool:
    """Whether it is more than Python's arithmetic or indexing."""
    touches_tensors = any(tensors_of(example(each)) for each in (node, *node.all_input_nodes))
    return touches_tensors and not is_pick(node)


def _as_function(segment: Segment) -> Callable[..., Any]:
    """FX names a node's target in the code that it writes."""

    def run_plan(*arguments: Any) -> Any:
        return segment(arguments)

    return run_plan


class _Cut:
    def __init__(self, graph: Any, min_ops: int) -> None:
        self._judged = judged = Judged(graph)
        self._place = {node: index for index, node in enumerate(graph.nodes)}
        self._views = {node for node in judged.accepted if is_view(node)}
        self._nodes = [node for node in graph.nodes if node not in self._views and not is_pick(node)]
        self._planned = {node for node in self._nodes if node in judged.accepted}
        self.refused = dict(judged.refused)
        self._stages = self._assign_stages()
        groups = defaultdict[object, list[Node]](list)
        for node in self._nodes:
            if node in self._planned:
                groups[self._stages[node], tensors_of(example(node))[0].device].append(node)
        self._runs = []
        for run in groups.values():
            if len(run) >= min_ops or any(op_name(node).endswith(_HEAVY) for node in run):
                self._runs.append(run)
            else:
                why = f"a run of under {min_ops} ops with no product, convolution or attention gains nothing"
                self.refused |= dict.fromkeys(run, why)
                self._planned.difference_update(run)
        self._parts = {run[0]: self._parts_of(run) for run in self._runs}
        read = [each for node in self._nodes if node not in self._planned for each in node.all_input_nodes]
        read += [each for _, inputs in self._parts.values() for each in inputs]
        self._stored = set(map(self._viewed, read))

    def _viewed(self, node: Node) -> Node:
        while node in self._views:
            node = node.args[0]
        return node

    def _producer(self, node: Node) -> Node:
        while node in self._views or is_pick(node):
            node = node.args[0]
        return node

    def _producers(self, node: Node) -> list[Node]:
        return [self._producer(each) for each in node.all_input_nodes]

    def _assign_stages(self) -> dict[Node, int]:
        stages: dict[Node, int] = {}
        readers = defaultdict[Node, list[Node]](list)
        last_effect = 0  # random ops and those with side effects keep their order
        for node in self._nodes:
            for each in (producers := self._producers(node)):
                readers[each].append(node)
            earliest = max((stages[each] for each in producers), default=0)
            if node in self._planned:
                stages[node] = earliest | 1
            elif node.op == "placeholder" or is_pure(node):
                stages[node] = earliest + earliest % 2
            else:
                stages[node] = last_effect = max(earliest + earliest % 2, last_effect)
        # What only a later plan reads, such as a cast of its weights, is computed there and never stored.
        for node in reversed(self._nodes):
            if node in self._planned and self._planned.issuperset(readers[node]):
                stages[node] = min((stages[each] for each in readers[node]), default=stages[node])
        return stages

    def _parts_of(self, run: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Its nodes with the views that they read, and what those take from outside."""
        members, inputs, pending = set(run), set[Node](), list(run)
        nodes = set(run)
        while pending:
            for each in pending.pop().all_input_nodes:
                if each in nodes or each in inputs:
                    continue
                if self._producer(each) in members or self._is_read_through(each):
                    nodes.add(each)
                    pending.append(each)
                else:
                    inputs.add(each)
        return self._in_order(nodes), self._in_order(inputs)

    def _is_read_through(self, node: Node) -> bool:
        """Whether a plan is to take what it views, in its place."""
        if node not in self._views:
            return False
        is_plain = torch.is_tensor(example(node)) and has_plain_axes(example(node))
        return not is_plain or has_plain_axes(example(self._viewed(node)))

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._place.__getitem__)

    def steps(self) -> list[Node | list[Node]]:
        """PyTorch's nodes and the runs, in an order that can be executed."""
        *nodes, output = (node for node in self._nodes if node not in self._planned)
        keyed: list[tuple[Node, Node | list[Node]]] = [(node, node) for node in nodes]
        keyed += [(run[0], run) for run in self._runs]
        keyed.sort(key=lambda pair: (self._stages[pair[0]], self._place[pair[0]]))
        return [*(step for _, step in keyed), output]

    def extracted(self, run: Sequence[Node]) -> tuple[Run, list[Node], list[Node]]:
        """With the nodes that are its inputs, and those that are its outputs."""
        judged, (nodes, inputs) = self._judged, self._parts[run[0]]
        results = [each for node in run for each in (node, *filter(is_pick, node.users))]
        outputs = [node for node in results if node in self._stored]
        nodes = self._in_order({*nodes, *outputs})
        symbols = symbols_in([example(node) for node in (*inputs, *nodes)])
        sizes = [node for symbol, node in judged.sizes.items() if symbol in symbols]
        scalars = sizes + [node for node in inputs if node in judged.scalars and node not in sizes]
        inputs = scalars + [node for node in inputs if node not in judged.scalars]
        found = Run(
            module=subgraph(inputs, nodes, outputs)[0],
            device=tensors_of(example(run[0]))[0].device,
            inputs=[example(node) for node in inputs],
            outputs=[example(node) for node in outputs],
            size_count=len(sizes),
            scalar_count=len(scalars),
            numbers=[index for index, node in enumerate(inputs) if node in judged.numbers],
            guarded={index for index, node in enumerate(inputs) if node.op == "placeholder"},
        )
        return found, inputs, outputs
