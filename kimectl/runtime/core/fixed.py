"""One graph for all of a bucket's sizes and addresses, for a program that has movers."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import partial

from kimectl.base.sizes import resolve
from kimectl.plan.launch import Pointer
from kimectl.plan.model import Bucket, Movers
from kimectl.runtime.core.driver import direct, failure, pointer
from kimectl.runtime.core.launch import CONFIG_STREAM, ModuleTable, build_chain, configure


class FixedGraph:
    """`addresses` has the bucket's fixed buffers too. It serves one thread at a time."""

    def __init__(
        self, code: ModuleTable, movers: Movers, bucket: Bucket, addresses: Mapping[str, int]
    ) -> None:
        launches = [step.launch for step in (*bucket.steps, movers.outward)]
        self._graph = build_chain([code.launcher(each, bucket.dims) for each in launches], addresses)
        inward, sizes = movers.inward.launch, {**bucket.dims, **code.sizes}
        self._config = configure(resolve(inward.grid, sizes), resolve(inward.block, sizes), (1, 1, 1), 0)
        self._stream = ctypes.c_void_p.from_address(self._config.getPtr() + CONFIG_STREAM)
        own = [
            addresses[each.buffer]
            for each in inward.arguments
            if isinstance(each, Pointer) and each.buffer in addresses
        ]
        count = len(inward.arguments)
        self._words = (ctypes.c_uint64 * count)(*[0] * (count - len(own)), *own)
        start = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))
        places = (
            self._config.getPtr(),
            int(code.modules[inward.kernel].function),
            ctypes.addressof(self._pointers),
        )
        self._move_in = partial(direct().cuLaunchKernelEx, *map(pointer, places), None)
        self._write = struct.Struct(f"{count - len(own)}Q").pack_into

    def launch(self, call: Sequence[int], stream: int) -> None:
        """`call` has the true size of each dim, and then the address of each input and each output."""
        self._write(self._words, 0, *call)
        self._stream.value = stream
        if status := self._move_in() or self._graph.replay(self._stream):
            raise failure(status)
