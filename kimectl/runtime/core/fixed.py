"""One graph for all of a bucket's sizes and addresses, for a program that has movers."""

import ctypes
import struct
from collections.abc import Mapping

from kimectl.base.sizes import resolve
from kimectl.plan.launch import Pointer
from kimectl.plan.model import Bucket, Movers
from kimectl.runtime.core.driver import failure
from kimectl.runtime.core.graphs import EditableGraph, nodes_of
from kimectl.runtime.core.launch import KernelNode, ModuleTable


class FixedGraph:
    """`addresses` has the bucket's fixed buffers too. It serves one thread at a time."""

    def __init__(
        self, code: ModuleTable, movers: Movers, bucket: Bucket, addresses: Mapping[str, int]
    ) -> None:
        inward, sizes = movers.inward.launch, {**bucket.dims, **code.sizes}
        own = [
            addresses[each.buffer]
            for each in inward.arguments
            if isinstance(each, Pointer) and each.buffer in addresses
        ]
        count = len(inward.arguments)
        self._words = (ctypes.c_uint64 * count)(*[0] * (count - len(own)), *own)
        start = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))
        geometry = (*resolve(inward.grid, sizes), *resolve(inward.block, sizes), 0)
        mover = KernelNode(code.modules[inward.kernel].parameters(geometry, ctypes.addressof(self._pointers)))
        launchers = [code.launcher(step.launch, bucket.dims) for step in (*bucket.steps, movers.outward)]
        first, *others = nodes_of(launchers, addresses)
        # Kernels read the sizes early, so none may start before the mover has ended.
        self._graph = EditableGraph([mover, first._replace(overlap=False), *others])
        self._write = struct.Struct(f"{count - len(own)}Q").pack_into
        self._call: tuple[int, ...] = ()

    def bound(self, call: tuple[int, ...]) -> EditableGraph:
        """`call` has the true size of each dim, and then the address of each input and each output."""
        if call != self._call:
            self._call = ()
            self._write(self._words, 0, *call)
            if status := self._graph.edits[0]():
                raise failure(status)
            self._call = call
        return self._graph
