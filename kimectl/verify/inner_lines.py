"""The values of a spec's lines in one call, whether or not the plan stores them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError, suggest
from kimectl.ir.evaluation import run_definitions
from kimectl.ir.graph import Graph
from kimectl.runtime.core.device import Gpu, context_of, program_for
from kimectl.verify.by_lines import Allocations, bind_bucket
from kimectl.verify.host_check import HostCall


@dataclass(frozen=True)
class LineValue:
    array: Array
    source: Literal["device", "reference"]


def check_line_names(graph: Graph, names: Iterable[str]) -> None:
    lines = [line.name for line in graph.definitions]
    for name in names:
        if name in lines:
            continue
        if given := graph.buffers.get(name):
            kind = {"input": "an input", "state": "state"}.get(given.role, "a weight")
            raise InputError(f"--line: '{name}' is {kind}, not a line under `ops`")
        raise InputError(f"--line: the plan has no line '{name}'{suggest(name, lines)}")


def line_values(call: HostCall, names: Collection[str], gpu: Gpu | None) -> dict[str, LineValue]:
    """In the spec's order, and with the leading axes that the call's inputs have."""
    stored = _download(call, names, gpu) if gpu else {}
    return complete_lines(call, names, stored)


def complete_lines(
    call: HostCall, names: Collection[str], stored: Mapping[str, Array]
) -> dict[str, LineValue]:
    """A line that is not among the `stored` is computed by the reference, from the nearest that are."""
    graph = call.spec.graph
    missing = graph.behind([name for name in names if name not in stored], stored)
    results = run_definitions(missing, {**call.tensors, **stored}, call.dims)
    values = {name: array for name, array in results if name in names} | dict(stored)
    return {
        name: LineValue(values[name].reshape(shape), "device" if name in stored else "reference")
        for name, shape in call.shapes(names).items()
    }


def _download(call: HostCall, names: Collection[str], gpu: Gpu) -> dict[str, Array]:
    """Those of `names` that the device holds, and the lines there from which the others follow."""
    graph = call.spec.graph
    folded = {fold.name for fold in program_for(call.plan, gpu).folds}
    with context_of(gpu):
        memory = Allocations()
        bound = bind_bucket(call.plan, call.inputs | call.state, call.dims, gpu, memory)
        # Each buffer has memory of its own here, so a line outlasts the launches after it, unless one of
        # them updates it in place.
        held, passing = {}, {}
        for line, _ in bound.stored_lines(graph):
            if bound.shared.get(line.buffer, line.buffer) == line.buffer:
                held[line.buffer] = line
            elif line.buffer in names:
                passing[line.buffer] = bound.download(line)
        held |= {line.name: line.output for line in graph.definitions if line.name in folded}
        bound.stream.synchronize()
        missing = graph.behind(set(names) - {*held, *passing}, {*held, *passing})
        needed = {*names, *(name for line in missing for name in line.reads)}
        return passing | {name: bound.download(line) for name, line in held.items() if name in needed}
