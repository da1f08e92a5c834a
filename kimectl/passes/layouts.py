"""Choosing the one layout in which the device holds each weight."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kimectl.base.targets import Target
from kimectl.ir import ops
from kimectl.ir.graph import Graph
from kimectl.ir.node import Node
from kimectl.ir.operand import Layout
from kimectl.passes import convolutions, products
from kimectl.spec.model import Spec


def choose_layouts(graph: Graph, spec: Spec, target: Target) -> Graph:
    """What all of a weight's readers want, or else dense, which every kernel can read."""
    values = [definition.value for definition in graph.definitions]
    wishes: defaultdict[str, set[Layout]] = defaultdict(set)
    for value in values:
        for name, wanted in _wishes(spec, target, value):
            wishes[name].add(wanted)
    declared = {each.buffer: each for each in graph.weights}
    for operand in (each for value in values for each in value.operands if each != declared.get(each.buffer)):
        wishes[operand.buffer].add("dense")  # views are of dense buffers
    for name in _tables(values):
        wishes[name].add("tiled" if wishes[name] == {"tiled"} else "dense")
    layouts = {each.buffer: _granted(wishes[each.buffer]) for each in graph.weights if not each.quantization}

    # The matrices of a ragged product are all tiled, or none is.
    lists = [node.args[1:-1] for value in values for node in value.walk() if node.op is ops.RAGGED_LINEAR]
    while mixed := [each for each in lists if len({layouts.get(w.name) == "tiled" for w in each}) > 1]:
        layouts |= {w.name: "dense" for each in mixed for w in each if w.name in layouts}
    chosen = {
        each.buffer: layouts.get(each.buffer, "lossless" if each.is_lossless else "blocks")
        for each in graph.weights
    }
    return graph.with_operands(
        lambda each: replace(each, layout=chosen[each.buffer]) if each == declared.get(each.buffer) else each
    )


def _wishes(spec: Spec, target: Target, node: Node, wanted: Layout = "dense") -> Iterator[tuple[str, Layout]]:
    """Each tensor that `node` reads, with the layout that its reader would like."""
    if node.op is ops.TENSOR:
        yield node.name, wanted
    for position, argument in enumerate(node.args):
        if isinstance(node.op, ops.MatrixProduct):
            read = products.read_in_place(node, position, spec, target)
            yield from _wishes(
                spec, target, read, products.weight_layout(node, position, read, spec.cublaslt)
            )
        elif isinstance(node.op, ops.Convolution):
            yield from _wishes(spec, target, argument, convolutions.weight_layout(node, position))
        elif not (node.op is ops.EMBEDDING and position and argument.source):
            yield from _wishes(spec, target, argument)


def _tables(values: list[Node]) -> set[str]:
    """An embedding can share a table with a product that wants it tiled, as a language model's head does."""
    return {node.args[1].name for value in values for node in value.walk() if node.op is ops.EMBEDDING}


def _granted(wishes: set[Layout]) -> Layout:
    if wishes == {"tiled", "filter"}:
        return "filter"
    return next(iter(wishes)) if len(wishes) == 1 else "dense"
