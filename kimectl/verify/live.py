"""The right values of a spec's lines, of which only those that are still wanted are held."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from kimectl.ir import ops
from kimectl.ir.graph import Definition, Graph

Value = TypeVar("Value")
# Gives each line's value in turn, and itself holds on to none that no later line reads.
Run = Callable[[Sequence[Definition], Mapping[str, Value]], Iterator[tuple[str, Value]]]


def judged_lines(graph: Graph) -> list[str]:
    """All that a call leaves behind."""
    return [*graph.outputs, *graph.last_versions.values()]


def repeats_itself(graph: Graph) -> bool:
    """Whether a call that is made again gives the same results: only attention uses the state, if any."""
    nodes = [node for line in graph.definitions for node in line.value.walk()]
    caches = sum(isinstance(node.op, ops.CacheOp) for node in nodes)
    return caches == sum(node.operand.role == "state" for node in nodes if node.source)


class LiveLines(Generic[Value]):
    """A line that is not held is computed from the nearest that are. `given` and the outputs always stay."""

    def __init__(self, graph: Graph, given: Mapping[str, Value], run: Run[Value]) -> None:
        self._graph, self._run = graph, run
        self._judged = judged_lines(graph)
        self._lasting = {*given, *graph.outputs}
        self.held = dict(given)

    def __getitem__(self, name: str) -> Value:
        self.compute([name])
        return self.held[name]

    def compute(self, names: Iterable[str]) -> None:
        if missing := set(names) - self.held.keys():
            lines = self._graph.behind(missing, self.held)
            self.held |= {name: value for name, value in self._run(lines, self.held) if name in missing}

    def before(self, lines: Sequence[Definition]) -> Mapping[str, Value]:
        """What these lines need to be computed."""
        self.compute({name for line in lines for name in line.reads} - {line.name for line in lines})
        return self.held

    def keep(self, names: Collection[str]) -> None:
        self.held = {name: each for name, each in self.held.items() if name in names or name in self._lasting}

    def advance(self, known: Collection[str]) -> None:
        """Keeps only what the rest of the way to the outputs reads, once the `known` lines are behind."""
        rest = self._graph.behind([name for name in self._judged if name not in known], known)
        self.keep({name for line in rest for name in line.reads})
