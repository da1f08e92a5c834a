"""Which ops of each graph run in plans, and why the others do not. It holds only text and numbers."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

log = logging.getLogger("kimectl.backend")
_MOST_PLACES = 3


@dataclass(frozen=True)
class Op:
    name: str  # such as aten.addmm
    place: str  # its file and line, and its module
    why: str = ""  # it runs in PyTorch


@dataclass(frozen=True)
class Build:
    sizes: str  # that it serves; empty in a graph of fixed shapes
    spec: str = field(repr=False)  # as YAML
    launches: int | None  # None where no kernel was compiled
    warnings: tuple[str, ...] = ()


@dataclass
class PlanReport:
    """A run of ops, which has one build for each range of sizes that it has met."""

    ops: list[Op]
    device: str
    builds: list[Build] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # why some calls, or all, ran in PyTorch

    @property
    def has_failed(self) -> bool:
        return bool(self.failures) and not self.builds


@dataclass
class GraphReport:
    place: str  # of its first op
    why: str = ""  # all of it runs in PyTorch
    runs: list[PlanReport] = field(default_factory=list)
    left: list[Op] = field(default_factory=list)  # out of every run

    @property
    def plans(self) -> list[PlanReport]:
        return [run for run in self.runs if not run.has_failed]

    @property
    def in_plans(self) -> list[Op]:
        return [op for plan in self.plans for op in plan.ops]

    @property
    def in_pytorch(self) -> list[Op]:
        failed = [replace(op, why=run.failures[0]) for run in self.runs if run.has_failed for op in run.ops]
        return self.left + failed

    @property
    def summary(self) -> str:
        if self.why:
            return f"graph at {self.place}: all in PyTorch, since {self.why}"
        return (
            f"graph at {self.place}: {_count(len(self.in_plans), 'op')} in "
            f"{_count(len(self.plans), 'plan')}, {len(self.in_pytorch)} in PyTorch"
        )

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield self.summary
        for number, plan in enumerate(self.plans, 1):
            engine = "the NumPy reference" if plan.device == "cpu" else plan.device
            yield f"  plan {number}, on {engine}: {_tally(plan.ops)}"
            ends = dict.fromkeys([plan.ops[0].place, plan.ops[-1].place])
            yield f"    {'from' if len(ends) > 1 else 'at'} {' to '.join(ends)}"
            for build in plan.builds:
                launches = "" if build.launches is None else f": {_count(build.launches, 'launch', 'es')}"
                if build.sizes or launches:
                    yield f"    built{build.sizes and f' for {build.sizes}'}{launches}"
                yield from (f"      {warning}" for warning in build.warnings)
            yield from (f"    some calls ran in PyTorch: {why}" for why in plan.failures)
        for why, ops in _by_reason([] if self.why else self.in_pytorch).items():
            places = list(dict.fromkeys(op.place for op in ops))
            more = f"; and {len(places) - _MOST_PLACES} more" if len(places) > _MOST_PLACES else ""
            yield f"  in PyTorch: {_tally(ops)}"
            yield f"    because {why}"
            yield f"    at {'; '.join(places[:_MOST_PLACES])}{more}"


@dataclass(frozen=True)
class CompileReport:
    """It prints as text. Its graphs gain builds as calls bring new sizes."""

    graphs: list[GraphReport]

    @property
    def plans(self) -> list[PlanReport]:
        return [plan for graph in self.graphs for plan in graph.plans]

    @property
    def in_plans(self) -> list[Op]:
        return [op for graph in self.graphs for op in graph.in_plans]

    @property
    def in_pytorch(self) -> list[Op]:
        return [op for graph in self.graphs for op in graph.in_pytorch]

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs)) or "kimectl has been given no graph; call the compiled model"


class History:
    """The graphs that the backend was given, and what the user has been warned of."""

    def __init__(self) -> None:
        self.graphs: list[GraphReport] = []
        self._told: set[str] = set()

    def tell(self, subject: str, message: str) -> None:
        """Warns once of each subject."""
        if subject not in self._told:
            self._told.add(subject)
            warnings.warn(message, stacklevel=2)

    def clear(self) -> None:
        self.graphs.clear()
        self._told.clear()


history = History()


def failure(stage: str, error: Exception) -> str:
    """An error's message as a reason, on one line."""
    return f"{stage} failed: {' '.join(str(error).split())[:400] or type(error).__name__}"


def _count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else ending}"


def _tally(ops: Sequence[Op]) -> str:
    counts = Counter(op.name for op in ops)
    return ", ".join(f"{name} x{count}" if count > 1 else name for name, count in counts.items())


def _by_reason(ops: Sequence[Op]) -> Mapping[str, list[Op]]:
    groups: dict[str, list[Op]] = {}
    for op in ops:
        groups.setdefault(op.why, []).append(op)
    return groups
