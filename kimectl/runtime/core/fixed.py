"""One graph for all of a bucket's sizes and addresses, for a program that has movers."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from kimectl.base.sizes import resolve
from kimectl.plan.launch import Pointer
from kimectl.plan.model import Bucket, Movers
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import ModuleTable, build_chain, configure


class FixedGraph:
    """`addresses` has the bucket's fixed buffers too. It serves one stream, and one thread at a time."""

    def __init__(
        self, code: ModuleTable, movers: Movers, bucket: Bucket, addresses: Mapping[str, int], stream: Any
    ) -> None:
        launches = [step.launch for step in (*bucket.steps, movers.outward)]
        self._graph = build_chain([code.launcher(each, bucket.dims) for each in launches], addresses)
        inward, sizes = movers.inward.launch, {**bucket.dims, **code.sizes}
        self._function, self._stream = code.modules[inward.kernel].function, stream
        self._config = configure(resolve(inward.grid, sizes), resolve(inward.block, sizes), (1, 1, 1), 0)
        self._config.hStream = stream
        own = [
            addresses[each.buffer]
            for each in inward.arguments
            if isinstance(each, Pointer) and each.buffer in addresses
        ]
        count = len(inward.arguments)
        self._words = (ctypes.c_uint64 * count)(*[0] * (count - len(own)), *own)
        start = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))
        self._arguments = ctypes.addressof(self._pointers)
        self._write = struct.Struct(f"{count - len(own)}Q").pack_into

    def launch(self, call: Sequence[int]) -> None:
        """`call` has the true size of each dim, and then the address of each input and each output."""
        self._write(self._words, 0, *call)
        check(cuda.cuLaunchKernelEx(self._config, self._function, self._arguments, 0))
        self._graph.launch(self._stream)
