"""Calls on NumPy arrays. Each borrows a Staging of its bucket, so that threads' copies overlap."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from kimectl.base.dtypes import Array
from kimectl.base.tensors import Tensor
from kimectl.runtime.core.engine import BoundCall, Engine
from kimectl.runtime.request import Request
from kimectl.runtime.staging import Staging


class HostCalls:
    """Around each method but `run`, callers hold the engine's lock and make its context current."""

    def __init__(self, engine: Engine, tensors: Sequence[Tensor]) -> None:
        self._engine, self._tensors = engine, tensors
        self._all: list[Staging] = []
        self._idle: defaultdict[int, list[Staging]] = defaultdict(list)

    @property
    def device_bytes(self) -> int:
        return sum(staging.device.bytes for staging in self._all)

    def run(
        self,
        request: Request,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        require_open: Callable[[], None],
    ) -> None:
        """`require_open` is called each time that the lock is taken."""
        engine = self._engine
        with engine.context, self._borrow(request.bucket, require_open) as staging:
            staging.send(inputs)
            work = BoundCall(request.bucket, tuple(request.dims.items()), staging.addresses)
            with engine.lock:
                require_open()
                engine.run(work, int(staging.stream.handle))
            staging.receive(outputs)

    def warm(self, bucket: int, dims: Mapping[str, int], require_open: Callable[[], None]) -> None:
        sizes = tuple({**self._engine.program.buckets[bucket].dims, **dims}.items())
        with self._borrow(bucket, require_open) as staging:
            self._engine.prepare(bucket, int(staging.stream.handle))
            self._engine.build_graph(BoundCall(bucket, sizes, staging.addresses), int(staging.stream.handle))

    def close(self) -> None:
        """A call in another thread still owns its staging, which is freed when that call ends."""
        self._all.clear()
        self._idle.clear()

    @contextmanager
    def _borrow(self, bucket: int, require_open: Callable[[], None]) -> Iterator[Staging]:
        with self._engine.lock:
            require_open()
            idle = self._idle[bucket]
            if not idle:
                idle.append(Staging(self._tensors, self._engine.program.buckets[bucket].dims))
                self._all.append(idle[0])
            staging = idle.pop()
        try:
            yield staging
        finally:
            idle.append(staging)
