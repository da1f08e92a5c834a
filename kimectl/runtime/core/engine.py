"""One program on one GPU: its weights and state, and the arenas, scratch and graphs of its streams."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kimectl.base.errors import InputError, KimeError
from kimectl.base.sizes import round_up
from kimectl.base.tensors import Tensor, Weight
from kimectl.plan import wire
from kimectl.plan.model import Bucket, Memory, Program
from kimectl.runtime.core.binding import buffer_addresses, fixed_addresses, weight_addresses
from kimectl.runtime.core.captures import Captures
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.fixed import FixedGraph
from kimectl.runtime.core.launch import AnyLauncher, Chain, Launcher, ModuleTable, build_chain
from kimectl.runtime.core.resources import (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    DeviceMemory,
    Event,
    FaultRecord,
    Stream,
    is_capturing,
    synchronize,
)
from kimectl.runtime.core.staging import Staging
from kimectl.runtime.core.state import State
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
    """What belongs to one stream. Its calls run in order, so they can share an arena.

    The caller may destroy a stream at any time between calls, so only the legacy one is used outside them.
    """

    stream: Any
    is_legacy: bool
    finished: Event = field(default_factory=Event)  # follows its last call, or on the legacy stream, `mark`
    identity: int | None = None  # of the stream, since the driver gives a destroyed one's handle to another
    arena: DeviceMemory = field(default_factory=lambda: DeviceMemory(0, "an arena"))
    faults: FaultRecord | None = None  # once it has run a program that can report any
    fixed: dict[int, FixedGraph] = field(default_factory=dict)  # by bucket, for a program with movers
    # A call is launched plainly the first time, and is worth a graph when it comes again.
    graphs: dict[BoundCall, Chain | None] = field(default_factory=dict)
    # It has run since the last refit or reset, and is ordered after that. With state, only one lane is.
    active: bool = False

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

    def take_fault(self) -> str:
        """The message of any fault that its calls have reported so far. Only then does it wait for them."""
        if not (self.faults and self.faults.words[0]):
            return ""
        self.mark().synchronize()
        return self.faults.take()

    def forget_graphs(self) -> None:
        self.graphs.clear()
        self.fixed.clear()

    def remember(self, work: BoundCall, graph: Chain | None) -> None:
        self.graphs[work] = graph
        if len(self.graphs) > _MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]


class Engine:
    """Any thread may call it. It takes its own lock and makes its own context current.

    `admit` is called each time that the lock is taken for a caller, and raises to turn that caller away.
    """

    def __init__(
        self,
        program: Program,
        tensors: Sequence[Tensor],
        state: Sequence[Tensor],
        state_dims: Mapping[str, int],
        context: Context,
    ) -> None:
        """`tensors` are the plan's inputs and outputs."""
        self.program, self._tensors = program, tensors
        self._context, self._lock, self._closed = context, threading.RLock(), False
        with context:
            self._code = code = ModuleTable(context.gpu, program.kernels, state_dims)
            self._packer = Packer(code, program.slots, program.folds)
            flag = round_up(program.weight_bytes, 4)
            self._weights = DeviceMemory(flag + 4, "the weights")
            self._state = State(state, state_dims)
            self._scratch = DeviceMemory(0, "scratch")
            self._scratch_released, self._refitted, self._own_stream = Event(), Event(), Stream()
            # For the launches that no lane sees: folds, and those in callers' graphs.
            reports = any(launch.reports_faults for launch in program.launches)
            self._faults = FaultRecord() if reports else None
        self._addresses = weight_addresses(program, self._weights.address) | self._state.addresses
        self._addresses[wire.FLAG] = self._weights.address + flag
        if self._faults:
            self._addresses[wire.FAULT] = self._faults.address
        self._scratch_lane: _Lane | None = None
        self._lanes: dict[int, _Lane] = {}
        self._captures = Captures()
        self._stagings: list[Staging] = []
        self._idle_stagings: list[Staging] = []

        @lru_cache(maxsize=_MOST_SIZES)
        def launchers(bucket: int, dims: tuple[tuple[str, int], ...]) -> list[AnyLauncher]:
            return [code.launcher(step.launch, dict(dims)) for step in program.buckets[bucket].steps]

        self._launchers = launchers

    def replay(self, work: BoundCall, stream: int) -> bool:
        """Does what `run` would, if that is only to launch a graph. A server's host time is spent here."""
        with self._lock:
            lane = self._lanes.get(stream)
            if not (lane and (graph := lane.graphs.get(work)) and self._is_ready(lane, stream)):
                return False
            if self.program.buckets[work.bucket].scratch_bytes:
                return False
            graph.launch(lane.stream)
            lane.end_call()
            return True

    def run_fixed(self, bucket: int, call: Sequence[int], stream: int, admit: Admit) -> None:
        """`run` for a program with movers, given the call as a FixedGraph takes it."""
        with self._lock:
            lane = self._lanes.get(stream)
            if lane and (graph := lane.fixed.get(bucket)) and self._is_ready(lane, stream):
                graph.launch(call)
                lane.end_call()
                return
        dims = tuple(zip(self.program.buckets[bucket].dims, call, strict=False))
        addresses = zip((tensor.name for tensor in self._tensors), call[len(dims) :], strict=True)
        self.run(BoundCall(bucket, dims, tuple(addresses)), stream, admit)

    def run(self, work: BoundCall, stream: int, admit: Admit) -> None:
        with self._context, self._lock:
            admit()
            self._run(work, stream)

    def run_and_wait(self, work: BoundCall, stream: int, admit: Admit) -> None:
        if not self._faults:
            self.run(work, stream, admit)
            self.wait(stream)
            return
        # With no other call in the stream, a fault is known to be this one's.
        with self._context, self._lock:
            synchronize(stream)
            self.run(work, stream, admit)
            synchronize(stream)
            _raise(self._lane(stream).take_fault())

    def check(self, stream: int, admit: Admit) -> None:
        """Waits for the stream, and raises what its calls, or the launches that no lane sees, reported."""
        with self._context:
            if is_capturing(stream):
                raise InputError(
                    "a plan cannot wait for a stream that is being captured; check after a replay"
                )
            synchronize(stream)
            with self._lock:
                admit()
                if self._faults:
                    _raise(self._lane(stream).take_fault() or self._faults.take())

    def take_fault(self, stream: int) -> str:
        with self._context, self._lock:
            return "" if self._closed else self._lane(stream).take_fault()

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
            stream = int(staging.stream.handle)
            with self._lock:
                admit()
                lane = self._lane(stream)
                self._run(BoundCall(bucket, dims, staging.addresses), stream)
            receive(staging)
            _raise(lane.take_fault())

    def wait(self, stream: int) -> None:
        with self._context:
            synchronize(stream)

    def warm(self, buckets: Sequence[int], stream: int, admit: Admit) -> None:
        with self._context, self._lock:
            admit()
            self._warm(buckets, stream)

    def warm_staged(self, buckets: Sequence[int], dims: Mapping[str, int], admit: Admit) -> None:
        """Builds the graph of a staged call at `dims`. A dim that is left out has its bucket's size."""
        with self._context, self._lock, self._borrow_staging(max(buckets), admit) as staging:
            stream = int(staging.stream.handle)
            self._warm(buckets, stream)
            for index in () if self.program.movers else buckets:
                staging.arrange(own := self.program.buckets[index].dims)
                self._build_graph(BoundCall(index, tuple({**own, **dims}.items()), staging.addresses), stream)

    def load(self, sources: Sources) -> None:
        """The first weights and state, before any other thread has the engine."""
        with self._context:
            if self._state.bytes:
                self._state.zero(self._own_stream.handle)
                self._own_stream.synchronize()  # a caller's graph waits for no event of ours
            if sources or not self.program.slots:  # folds of constants alone wait for no refit
                self._packer.write(sources, self._addresses, self._own_stream.handle)

    @contextmanager
    def resetting(self, stream: int, admit: Admit) -> Iterator[None]:
        """Zeroes the state in a stream. No call starts until the block has ended."""
        with self._context, self._lock:
            admit()
            if is_capturing(stream):
                raise InputError(
                    "a plan cannot be reset while its stream is being captured; reset between replays"
                )
            self._between_calls(partial(self._state.zero, stream), stream)
            yield

    def is_captured(self) -> bool:
        """Whether a graph of the caller's that holds its launches is alive."""
        with self._context, self._lock:
            return self._captures.any_alive()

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
            return Memory(self.program.weight_bytes, plans, scratch, self._state.tensor_bytes)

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
                lane.forget_graphs()
            for resource in (*self._arenas(), self._scratch, self._own_stream):
                resource.close()
            self._lanes.clear()
            self._captures.close(self._free_what_graphs_use)
            # A call in another thread still owns its staging, which is freed when that call ends.
            self._stagings.clear()
            self._idle_stagings = []

    def _run(self, work: BoundCall, stream: int) -> None:
        lane = self._lane(stream)
        bucket = self.program.buckets[work.bucket]
        if is_capturing(stream):
            private = self._captures.workspace(lane.stream, work.bucket, bucket)
            buffers = buffer_addresses(bucket, private.arena.address, private.scratch.address)
            self._enqueue(work, buffers | self._addresses, lane.stream, overlap=True)
            return
        if lane.has_changed_hands():
            # The last stream with this handle may still be at work in the arena.
            lane.finished.hold(lane.stream)
            if lane.faults:  # and what it reports is not this one's
                lane.finished.synchronize()
                lane.faults.take()
            lane.identity = int(check(cuda.cuStreamGetId(lane.stream)))
        if fault := lane.take_fault():
            raise InputError(f"in an earlier call on this stream, {fault}; this call has not run")
        if not lane.active:
            self._activate(lane)
        self._reserve(lane, bucket.arena_bytes, bucket.scratch_bytes)
        if bucket.scratch_bytes and self._scratch_lane is not lane:
            self._scratch_released.hold(lane.stream)
        if self.program.movers:
            addresses = dict(work.addresses)
            call = [*(size for _, size in work.dims), *(addresses[each.name] for each in self._tensors)]
            self._fixed_graph(lane, work.bucket).launch(call)
        elif graph := lane.graphs.get(work) or (work in lane.graphs and self._build_graph(work, stream)):
            graph.launch(lane.stream)
        else:
            lane.remember(work, None)
            self._enqueue(work, self._lane_addresses(lane, bucket), lane.stream, overlap=lane.is_legacy)
        if bucket.scratch_bytes:
            self._scratch_released.record(lane.stream)
            self._scratch_lane = lane
        lane.end_call()

    def _activate(self, lane: _Lane) -> None:
        self._refitted.hold(lane.stream)
        if self._state.bytes:
            self._follow_calls(lane.stream)
        lane.end_call()  # what follows this lane follows those too, even if this call goes no further
        lane.active = True

    def _follow_calls(self, stream: Any) -> None:
        """Orders a stream after all calls so far. The caller must order later ones after that stream."""
        active = [lane for lane in self._lanes.values() if lane.active]
        for lane in active:
            lane.mark().hold(stream)
        for lane in active:
            lane.active = False

    def _is_ready(self, lane: _Lane, stream: int) -> bool:
        """Whether a call need only launch its graph."""
        if not lane.active or (lane.faults and lane.faults.words[0]) or not self._context.is_current():
            return False
        return lane.is_legacy or not (is_capturing(stream) or lane.has_changed_hands())

    def _warm(self, indices: Sequence[int], stream: int) -> None:
        lane, buckets = self._lane(stream), [self.program.buckets[index] for index in indices]
        self._reserve(
            lane, max(each.arena_bytes for each in buckets), max(each.scratch_bytes for each in buckets)
        )
        for index, bucket in zip(indices, buckets, strict=True):
            if self.program.movers:
                self._fixed_graph(lane, index)
            else:
                self._launchers(index, tuple(bucket.dims.items()))

    def _reserve(self, lane: _Lane, arena_bytes: int, scratch_bytes: int) -> None:
        """Allocates what a lane's eager calls need. Graphs go with the memory that they were bound to."""
        if scratch_bytes > self._scratch.bytes:
            larger = DeviceMemory(scratch_bytes, "scratch")
            self._scratch_released.synchronize()
            for each in self._lanes.values():
                each.forget_graphs()
            self._scratch = larger
        if arena_bytes > lane.arena.bytes:
            larger = DeviceMemory(arena_bytes, "an arena")
            for each in self._lanes.values() if self._state.bytes else [lane]:
                if each.arena.bytes:
                    each.mark().synchronize()
                each.forget_graphs()
                each.arena = larger
        if self._faults and not lane.faults:
            lane.faults = FaultRecord()

    def _fixed_graph(self, lane: _Lane, index: int) -> FixedGraph:
        if index not in lane.fixed:
            assert self.program.movers
            bucket = self.program.buckets[index]
            addresses = self._lane_addresses(lane, bucket) | fixed_addresses(bucket, lane.arena.address)
            lane.fixed[index] = FixedGraph(self._code, self.program.movers, bucket, addresses, lane.stream)
        return lane.fixed[index]

    def _build_graph(self, work: BoundCall, stream: int) -> Chain:
        """For a call whose memory is reserved."""
        lane = self._lane(stream)
        addresses = self._lane_addresses(lane, self.program.buckets[work.bucket]) | dict(work.addresses)
        lane.remember(work, graph := build_chain(self._launchers(work.bucket, work.dims), addresses))
        return graph

    def _refit(self, sources: Sources, stream: int) -> None:
        self._between_calls(partial(self._packer.write, sources, self._addresses, stream), stream)

    def _between_calls(self, write: Callable[[], None], stream: int) -> None:
        # Any stream may still be reading the old values.
        self._refitted.hold(stream)
        self._follow_calls(stream)
        try:
            write()
        finally:
            self._refitted.record(stream)

    def _read(self, weight: Weight, start: int, stop: int, rows: HostBytes) -> None:
        with self._context:
            self._refitted.hold(self._own_stream.handle)
            self._packer.read(weight, start, stop, rows, self._addresses, self._own_stream.handle)

    @contextmanager
    def _borrow_staging(self, bucket: int, admit: Admit) -> Iterator[Staging]:
        with self._lock:
            admit()
            idle = self._idle_stagings
            if not idle:
                self._stagings.append(Staging(self._tensors, mirrored=not self.program.movers))
                idle.append(self._stagings[-1])
            idle[-1].arrange(self.program.buckets[bucket].dims)
            staging = idle.pop()
        try:
            yield staging
        finally:
            with self._lock:
                idle.append(staging)

    def _free_what_graphs_use(self) -> None:
        self._weights.close()
        self._state.close()
        self._code.close()
        if self._faults:
            self._faults.close()

    def _arenas(self) -> list[DeviceMemory]:
        return list(dict.fromkeys(lane.arena for lane in self._lanes.values()))

    def _lane(self, stream: int) -> _Lane:
        key = -threading.get_ident() if stream == PER_THREAD_STREAM else stream
        if key not in self._lanes:
            lane = _Lane(cuda.CUstream(stream), stream <= LEGACY_STREAM)
            if self._state.bytes and self._lanes:  # all calls run in order, so one arena serves them
                (lane.arena,) = self._arenas()
            self._lanes[key] = lane
        return self._lanes[key]

    def _lane_addresses(self, lane: _Lane, bucket: Bucket) -> dict[str, int]:
        """All that its eager launches need but for the inputs and outputs."""
        addresses = buffer_addresses(bucket, lane.arena.address, self._scratch.address) | self._addresses
        return addresses | ({wire.FAULT: lane.faults.address} if lane.faults else {})

    def _enqueue(self, work: BoundCall, addresses: Mapping[str, int], stream: Any, overlap: bool) -> None:
        addresses = {**addresses, **dict(work.addresses)}
        for launch in self._launchers(work.bucket, work.dims):
            if isinstance(launch, Launcher) and not overlap:
                launch.without_overlap(addresses, stream)
            else:
                launch(addresses, stream)


def _raise(fault: str) -> None:
    if fault:
        raise InputError(fault)
