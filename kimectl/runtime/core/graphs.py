"""A call's launches, bound to their addresses and ready to replay.

Graphs are built node by node, since a capture would make other threads' synchronisations fail.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import AnyLauncher, Launcher
from kimectl.runtime.core.resources import Graph, Resource


class MixedGraph:
    """Graphs of our kernels, and between them the library's calls, which only a capture could record."""

    def __init__(self, launchers: Iterable[AnyLauncher], addresses: Mapping[str, int]) -> None:
        self._legs: list[Callable[[Any], None]] = []
        for ours, run in groupby(launchers, _is_kernel):
            if ours:
                self._legs.append(_graph(run, addresses).launch)
            else:
                self._legs += [partial(call, addresses) for call in run]

    def launch(self, stream: Any) -> None:
        for leg in self._legs:
            leg(stream)


Chain = Graph | MixedGraph


def build_chain(launchers: Sequence[AnyLauncher], addresses: Mapping[str, int]) -> Chain:
    return (_graph if all(map(_is_kernel, launchers)) else MixedGraph)(launchers, addresses)


def _is_kernel(launcher: AnyLauncher) -> bool:
    return isinstance(launcher, Launcher)


def _graph(launchers: Iterable[AnyLauncher], addresses: Mapping[str, int]) -> Graph:
    description, last = Resource(check(cuda.cuGraphCreate(0)), cuda.cuGraphDestroy), None
    for launcher in launchers:
        assert isinstance(launcher, Launcher)
        last = launcher.append_to(description.handle, last, addresses)
    return Graph(description)
