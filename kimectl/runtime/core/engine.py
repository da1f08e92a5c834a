"""One program on one GPU: its weights, and the arenas, scratch and graphs of the streams that run it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from kimectl.base.errors import KimeError
from kimectl.base.sizes import round_up
from kimectl.base.tensors import Tensor, Weight
from kimectl.plan import wire
from kimectl.plan.model import Memory, Program
from kimectl.runtime.core.binding import buffer_addresses, weight_addresses
from kimectl.runtime.core.captures import Captures
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import AnyLauncher, Chain, ModuleTable, build_chain
from kimectl.runtime.core.resources import (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    DeviceMemory,
    Event,
    Stream,
    is_capturing,
    synchronize,
)
from kimectl.runtime.core.staging import Staging
from kimectl.runtime.core.weights import HostBytes, Packer, Sources

_MOST_GRAPHS = 64  # for each stream
_MOST_SIZES = 512

Admit = Callable[[], None]
WeightReader = Callable[[Weight, int, int, HostBytes], None]  # fills the bytes with a range of rows


class BoundCall(NamedTuple):
    """A checked call."""

    bucket: int
    dims: tuple[tuple[str, int], ...]
    addresses: tuple[tuple[str, int], ...]  # of the inputs and outputs


@dataclass
class _Lane:
    """What belongs to one stream. Its calls run in order, so they can share arenas.

    The caller may destroy a stream at any time between calls, so only the legacy one is used outside them.
    """

    stream: Any
    is_legacy: bool
    finished: Event = field(default_factory=Event)  # follows its last call, or on the legacy stream, `mark`
    identity: int | None = None  # of the stream, since the driver gives a destroyed one's handle to another
    arenas: dict[int, DeviceMemory] = field(default_factory=dict)
    # A call is launched plainly the first time, and is worth a graph when it comes again.
    graphs: dict[BoundCall, Chain | None] = field(default_factory=dict)
    active: bool = False  # it has run since the last refit, and is ordered after that

    def has_changed_hands(self) -> bool:
        return not self.is_legacy and int(check(cuda.cuStreamGetId(self.stream))) != self.identity

    def end_call(self) -> None:
        if not self.is_legacy:
            self.finished.record(self.stream)

    def mark(self) -> Event:
        """An event that follows all its calls so far."""
        if self.is_legacy:
            # This fails, and breaks nothing, where using the legacy stream would break another's capture.
            check(cuda.cuStreamIsCapturing(self.stream))
            self.finished.record(self.stream)
        return self.finished

    def remember(self, work: BoundCall, graph: Chain | None) -> None:
        self.graphs[work] = graph
        if len(self.graphs) > _MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]


class Engine:
    """Any thread may call it. It takes its own lock and makes its own context current.

    `admit` is called each time that the lock is taken for a caller, and raises to turn that caller away.
    """

    def __init__(self, program: Program, tensors: Sequence[Tensor], context: Context) -> None:
        """`tensors` are the plan's inputs and outputs."""
        self.program, self._tensors = program, tensors
        self._context, self._lock, self._closed = context, threading.RLock(), False
        with context:
            self._code = code = ModuleTable(context.gpu, program.kernels)
            self._packer = Packer(code, program.slots, program.folds)
            flag = round_up(program.weight_bytes, 4)
            self._weights = DeviceMemory(flag + 4, "the weights")
            self._scratch = DeviceMemory(0, "scratch")
            self._scratch_released, self._refitted, self._own_stream = Event(), Event(), Stream()
        self._addresses = weight_addresses(program, self._weights.address) | {
            wire.FLAG: self._weights.address + flag
        }
        self._scratch_lane: _Lane | None = None
        self._lanes: dict[int, _Lane] = {}
        self._captures = Captures()
        self._stagings: list[Staging] = []
        self._idle_stagings: defaultdict[int, list[Staging]] = defaultdict(list)  # by bucket

        @lru_cache(maxsize=_MOST_SIZES)
        def launchers(bucket: int, dims: tuple[tuple[str, int], ...]) -> list[AnyLauncher]:
            return [code.launcher(step.launch, dict(dims)) for step in program.buckets[bucket].steps]

        self._launchers = launchers

    def replay(self, work: BoundCall, stream: int) -> bool:
        """Does what `run` would, if that is only to launch a graph. A server's host time is spent here."""
        with self._lock:
            lane = self._lanes.get(stream)
            if not (lane and lane.active and (graph := lane.graphs.get(work))):
                return False
            if self.program.buckets[work.bucket].scratch_bytes or not self._context.is_current():
                return False
            if is_capturing(stream) or lane.has_changed_hands():
                return False
            graph.launch(lane.stream)
            lane.end_call()
            return True

    def run(self, work: BoundCall, stream: int, admit: Admit) -> None:
        with self._context, self._lock:
            admit()
            self._run(work, stream)

    def run_staged(
        self,
        bucket: int,
        dims: tuple[tuple[str, int], ...],
        send: Callable[[Staging], None],
        receive: Callable[[Staging], None],
        admit: Admit,
    ) -> None:
        """A call on the host's bytes. Each has a Staging to itself, so that threads' copies overlap."""
        with self._context, self._borrow_staging(bucket, admit) as staging:
            send(staging)
            with self._lock:
                admit()
                self._run(BoundCall(bucket, dims, staging.addresses), int(staging.stream.handle))
            receive(staging)

    def wait(self, stream: int) -> None:
        with self._context:
            synchronize(stream)

    def warm(self, buckets: Iterable[int], stream: int, admit: Admit) -> None:
        with self._context, self._lock:
            admit()
            for index in buckets:
                self._prepare(index, stream)

    def warm_staged(self, buckets: Iterable[int], dims: Mapping[str, int], admit: Admit) -> None:
        """Builds the graph of a staged call at `dims`. A dim that is left out has its bucket's size."""
        with self._context, self._lock:
            admit()
            for index in buckets:
                sizes = tuple({**self.program.buckets[index].dims, **dims}.items())
                with self._borrow_staging(index, admit) as staging:
                    stream = int(staging.stream.handle)
                    self._prepare(index, stream)
                    self._build_graph(BoundCall(index, sizes, staging.addresses), stream)

    def load(self, sources: Sources) -> None:
        """The first weights, before any other thread has the engine."""
        if sources:
            with self._context:
                self._packer.write(sources, self._addresses, self._own_stream.handle)

    @contextmanager
    def refitting(self) -> Iterator[Callable[[Sources, int], None]]:
        """Gives what writes weights in a stream. No call starts until the block has ended."""
        with self._context, self._lock:
            yield self._refit

    @contextmanager
    def reading(self) -> Iterator[WeightReader]:
        """Gives what reads a weight's rows. No refit starts until the block has ended."""
        with self._context, self._lock:
            yield self._read

    def memory(self) -> Memory:
        with self._context, self._lock:
            if self._closed:
                return Memory(0, 0, 0)
            self._captures.collect()
            captured = self._captures.workspaces
            plans = sum(arena.bytes for arena in self._arenas()) + sum(each.arena.bytes for each in captured)
            plans += sum(staging.device.bytes for staging in self._stagings)
            scratch = self._scratch.bytes + sum(each.scratch.bytes for each in captured)
            return Memory(self.program.weight_bytes, plans, scratch)

    def close(self) -> None:
        """Waits for its own work alone: a wait for the whole device would break another thread's capture."""
        with self._context, self._lock:
            self._closed = True
            # A fault has ended all work, and whoever waits for that work is told of it.
            with suppress(KimeError):
                self._refitted.synchronize()
            for lane in self._lanes.values():
                with suppress(KimeError):
                    lane.mark().synchronize()
                lane.graphs.clear()
            for resource in (*self._arenas(), self._scratch, self._own_stream):
                resource.close()
            self._lanes.clear()
            self._captures.close(self._free_weights_and_code)
            # A call in another thread still owns its staging, which is freed when that call ends.
            self._stagings.clear()
            self._idle_stagings.clear()

    def _run(self, work: BoundCall, stream: int) -> None:
        lane = self._lane(stream)
        bucket = self.program.buckets[work.bucket]
        if is_capturing(stream):
            private = self._captures.workspace(lane.stream, work.bucket, bucket)
            self._enqueue(work, private.arena, private.scratch, lane.stream)
            return
        if lane.has_changed_hands():
            # The last stream with this handle may still be at work in the arenas.
            lane.finished.hold(lane.stream)
            lane.identity, lane.active = int(check(cuda.cuStreamGetId(lane.stream))), False
        if not lane.active:
            self._refitted.hold(lane.stream)
            lane.active = True
        if work.bucket not in lane.arenas:
            self._prepare(work.bucket, stream)
        if bucket.scratch_bytes and self._scratch_lane is not lane:
            self._scratch_released.hold(lane.stream)
        if graph := lane.graphs.get(work) or (work in lane.graphs and self._build_graph(work, stream)):
            graph.launch(lane.stream)
        else:
            lane.remember(work, None)
            self._enqueue(work, lane.arenas[work.bucket], self._scratch, lane.stream)
        if bucket.scratch_bytes:
            self._scratch_released.record(lane.stream)
            self._scratch_lane = lane
        lane.end_call()

    def _prepare(self, index: int, stream: int) -> None:
        """Allocates all that eager calls of this bucket in this stream need."""
        lane, bucket = self._lane(stream), self.program.buckets[index]
        if bucket.scratch_bytes > self._scratch.bytes:
            larger = DeviceMemory(bucket.scratch_bytes, "scratch")
            self._scratch_released.synchronize()
            for each in self._lanes.values():
                each.graphs.clear()
            self._scratch = larger
        if index not in lane.arenas:
            lane.arenas[index] = DeviceMemory(bucket.arena_bytes, "an arena")
        self._launchers(index, tuple(bucket.dims.items()))

    def _build_graph(self, work: BoundCall, stream: int) -> Chain:
        """For a call whose bucket is prepared."""
        lane = self._lane(stream)
        addresses = self._bind(work, lane.arenas[work.bucket], self._scratch)
        lane.remember(work, graph := build_chain(self._launchers(work.bucket, work.dims), addresses))
        return graph

    def _refit(self, sources: Sources, stream: int) -> None:
        # Any stream may still be reading the old weights.
        for lane in self._lanes.values():
            if lane.active:
                lane.mark().hold(stream)
        self._refitted.hold(stream)
        try:
            self._packer.write(sources, self._addresses, stream)
        finally:
            self._refitted.record(stream)
            for lane in self._lanes.values():
                lane.active = False

    def _read(self, weight: Weight, start: int, stop: int, rows: HostBytes) -> None:
        with self._context:
            self._refitted.hold(self._own_stream.handle)
            self._packer.read(weight, start, stop, rows, self._addresses, self._own_stream.handle)

    @contextmanager
    def _borrow_staging(self, bucket: int, admit: Admit) -> Iterator[Staging]:
        with self._lock:
            admit()
            idle = self._idle_stagings[bucket]
            if not idle:
                idle.append(Staging(self._tensors, self.program.buckets[bucket].dims))
                self._stagings.append(idle[0])
            staging = idle.pop()
        try:
            yield staging
        finally:
            idle.append(staging)

    def _free_weights_and_code(self) -> None:
        self._weights.close()
        self._code.close()

    def _arenas(self) -> list[DeviceMemory]:
        return [arena for lane in self._lanes.values() for arena in lane.arenas.values()]

    def _lane(self, stream: int) -> _Lane:
        key = -threading.get_ident() if stream == PER_THREAD_STREAM else stream
        return self._lanes.get(key) or self._lanes.setdefault(
            key, _Lane(cuda.CUstream(stream), stream <= LEGACY_STREAM)
        )

    def _bind(self, work: BoundCall, arena: DeviceMemory, scratch: DeviceMemory) -> dict[str, int]:
        buffers = buffer_addresses(self.program.buckets[work.bucket], arena.address, scratch.address)
        return {**buffers, **self._addresses, **dict(work.addresses)}

    def _enqueue(self, work: BoundCall, arena: DeviceMemory, scratch: DeviceMemory, stream: Any) -> None:
        addresses = self._bind(work, arena, scratch)
        for launch in self._launchers(work.bucket, work.dims):
            launch(addresses, stream)
