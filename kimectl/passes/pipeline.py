"""The passes in their order. Each keeps the meaning of a graph, roundings included."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kimectl.base.targets import DEFAULT_TARGET, Target
from kimectl.families.task import Task
from kimectl.ir import ops
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.node import Node, tensor
from kimectl.passes.canonicalise import canonicalise
from kimectl.passes.fold import fold
from kimectl.passes.fuse import fuse, merge
from kimectl.passes.kernels import gather_calls, protect_overwritten
from kimectl.passes.layouts import choose_layouts
from kimectl.passes.legalise import legalise
from kimectl.passes.partition import expand_quantized, partition
from kimectl.passes.state import protect_state
from kimectl.passes.views import resolve_views
from kimectl.spec.model import Spec

Pass = Callable[[Graph, Spec, Target], Graph]

PASSES: Mapping[str, Pass] = {
    "canonicalise": canonicalise,
    "views": resolve_views,
    "layouts": choose_layouts,
    "legalise": legalise,
    "partition": partition,
    "expand": expand_quantized,
    "fold": fold,
    "fuse": fuse,
    "merge": merge,
    "calls": gather_calls,
    "state": protect_state,
    "in_place": protect_overwritten,
}


@dataclass(frozen=True)
class Lowered:
    """A graph after the passes, and its definitions as tasks."""

    graph: Graph
    tasks: tuple[Task, ...]  # of each call
    folds: tuple[Task, ...]  # of each load and refit

    @staticmethod
    def of(graph: Graph, spec: Spec) -> "Lowered":
        tasks = [Task.of(definition, spec) for definition in graph.definitions]
        folds = tuple(task for task in tasks if task.output.role == "fold")
        return Lowered(graph, tuple(task for task in tasks if task.output.role != "fold"), folds)

    @cached_property
    def shared(self) -> dict[str, str]:
        """The values that take turns in one buffer through updates in place, each with the last of them."""
        found: dict[str, str] = {}
        for task in reversed(self.tasks):
            for new, old in task.overwrites.items():
                found[old] = found.setdefault(new, new)
        return found

    @cached_property
    def memories(self) -> dict[str, str]:
        """The name that a plan has for each value that has no buffer to itself."""
        return self.graph.versions | self.shared


def stages(spec: Spec, target: Target = DEFAULT_TARGET) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass."""
    graph = spec.graph
    for name, rewrite in PASSES.items():
        graph = rewrite(graph, spec, target)
        yield name, graph


def lower(spec: Spec, target: Target = DEFAULT_TARGET) -> Lowered:
    *_, (_, graph) = stages(spec, target)
    return Lowered.of(graph, spec)


def exact_tasks(spec: Spec, target: Target, skipped: Collection[str] = ()) -> list[Task]:
    """A task in f64 for each buffer that this target's plan writes, which only the plain kernels accept.

    They read dense weights, and run references in place of users' kernels. A Python one is left for the host.
    """

    def plain(node: Node) -> Node:
        if node.source and node.source.role == "weight" and node.source.layout != "view":
            return tensor(replace(node.source, layout="dense", quantization=None))
        if node.op is ops.DEQUANTIZE and node.args[1:]:
            return replace(node, op=ops.EMBEDDING, args=node.args[::-1])
        return node.args[0] if node.op is ops.DEQUANTIZE else node.reference or node

    graph, tasks = lower(spec, target).graph, []
    for part in (part for each in graph.definitions for part in each.parts if part.name not in skipped):
        definitions: tuple[Definition, ...] = (replace(part, values=(part.value.rewrite(plain),)),)
        if part.value.call and definitions[0].value.op is not ops.PYTHON:
            # Its own name for a line keeps the names of its scratch values apart from the plan's.
            alone = replace(
                graph, definitions=(replace(definitions[0], line=f"{part.name}.0"),), outputs=(part.name,)
            )
            for rewrite in (canonicalise, resolve_views, legalise, partition):
                alone = rewrite(alone, spec, target)
            definitions = alone.definitions
        tasks += [replace(Task.of(each, spec), exact=True) for each in definitions]
    return tasks
