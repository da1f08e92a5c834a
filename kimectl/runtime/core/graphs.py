"""A call's launches as graphs.

They are built node by node, since a capture would make other threads' synchronisations fail.
"""

import ctypes
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from kimectl.runtime.core.driver import check, cuda, direct, pointer
from kimectl.runtime.core.launch import AnyLauncher, KernelNode, Launcher
from kimectl.runtime.core.resources import CudaGraph, Resource


class EditableGraph(CudaGraph):
    """Each of `edits` reads one node's parameters again, and returns a status.

    Replays that are already enqueued keep the old ones. An edit costs the host a quarter of a launch.
    """

    def __init__(self, nodes: Sequence[KernelNode]) -> None:
        self._description, handles = _describe(nodes)  # an edit names a node of the description
        super().__init__(self._description)
        self._nodes, edit = nodes, direct().cuGraphExecKernelNodeSetParams_v2
        self.edits: list[Callable[[], int]] = [
            partial(edit, *map(pointer, (int(self.handle), int(handle), node.parameters.getPtr())))
            for handle, node in zip(handles, nodes, strict=True)
        ]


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

    def replay(self, stream: ctypes.c_void_p) -> int:
        self.launch(stream.value or 0)
        return 0


Chain = CudaGraph | MixedGraph


def build_chain(launchers: Sequence[AnyLauncher], addresses: Mapping[str, int]) -> Chain:
    return (_graph if all(map(_is_kernel, launchers)) else MixedGraph)(launchers, addresses)


def nodes_of(launchers: Iterable[AnyLauncher], addresses: Mapping[str, int]) -> list[KernelNode]:
    """Of kernels alone. Their arguments lie in the launchers."""
    nodes = []
    for launcher in launchers:
        assert isinstance(launcher, Launcher)
        nodes.append(launcher.node(addresses))
    return list(filter(None, nodes))


def _is_kernel(launcher: AnyLauncher) -> bool:
    return isinstance(launcher, Launcher)


def _graph(launchers: Iterable[AnyLauncher], addresses: Mapping[str, int]) -> CudaGraph:
    with _describe(nodes_of(launchers, addresses))[0] as description:
        return CudaGraph(description)


def _describe(nodes: Iterable[KernelNode]) -> tuple[Resource, list[Any]]:
    """A CUgraph of these in a row, and their handles."""
    graph, handles = Resource(check(cuda.cuGraphCreate(0)), cuda.cuGraphDestroy), list[Any]()
    for node in nodes:
        handle = check(cuda.cuGraphAddKernelNode(graph.handle, None, 0, node.parameters))
        if math.prod(node.cluster) > 1:
            value, name = cuda.CUkernelNodeAttrValue(), cuda.CUkernelNodeAttrID
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = node.cluster
            check(
                cuda.cuGraphKernelNodeSetAttribute(handle, name.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value)
            )
        if handles:
            edge = cuda.CUgraphEdgeData()
            if node.overlap:
                edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            check(cuda.cuGraphAddDependencies(graph.handle, handles[-1:], [handle], [edge], 1))
        handles.append(handle)
    return graph, handles
