"""One program on one GPU: its weights and state, and the order of its calls and refits across streams."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

from kimectl.base.errors import InputError, KimeError
from kimectl.base.sizes import round_up
from kimectl.base.tensors import Tensor, Weight
from kimectl.plan import wire
from kimectl.plan.model import Memory, Program
from kimectl.runtime.core.arenas import LEGACY, MOST_ARENAS, Arena, identity_of
from kimectl.runtime.core.binding import weight_addresses
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import direct, failure
from kimectl.runtime.core.fixed import FixedGraph
from kimectl.runtime.core.graphs import Chain, build_chain
from kimectl.runtime.core.lanes import Lane, Lanes, Words
from kimectl.runtime.core.launch import Launcher, ModuleTable, enqueue_call
from kimectl.runtime.core.resources import (
    LEGACY_STREAM,
    DeviceMemory,
    Event,
    FaultRecord,
    Stream,
    is_capturing,
    synchronize,
)
from kimectl.runtime.core.routes import Bases, BoundCall, Routes
from kimectl.runtime.core.staging import Staging
from kimectl.runtime.core.state import State
from kimectl.runtime.core.strided import enqueue_copy
from kimectl.runtime.core.weights import HostBytes, Packer, Sources
from kimectl.runtime.core.workspaces import ALIGNMENT, Room, Workspaces

Admit = Callable[[], None]
WeightReader = Callable[[Weight, int, int, HostBytes], None]  # fills the bytes with a range of rows


class Engine:
    """Any thread may call it. It takes its own lock, then an arena's, and makes its own context current.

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
            self._refitted, self._own_stream = Event(), Stream()
            # For the launches that no lane sees: folds, and those in callers' graphs.
            reports = any(launch.reports_faults for launch in program.launches)
            self._faults = FaultRecord() if reports else None
        self._addresses = weight_addresses(program, self._weights.address) | self._state.addresses
        self._addresses[wire.FLAG] = self._weights.address + flag
        if self._faults:
            self._addresses[wire.FAULT] = self._faults.address
        self.routes = Routes(program, [each.name for each in tensors], code, self._addresses)
        self._lanes, self._workspaces = Lanes(), Workspaces(context)
        self._stagings: list[Staging] = []
        self._idle_stagings: list[Staging] = []
        self._staging_turns = threading.BoundedSemaphore(MOST_ARENAS)
        self._has_movers, self._context_address = bool(program.movers), int(context.handle)
        self._driver, self._answer = direct(), ctypes.c_uint64()
        self._answer_place = ctypes.byref(self._answer)
        self._current_context = partial(self._driver.cuCtxGetCurrent, self._answer_place)

    def call(self, bucket: int, words: Words, stream: int, admit: Admit) -> None:
        """`run`, made short where the stream's lane is ready. A server's host time is spent here."""
        with self._lock:
            if not self._current_context() and self._answer.value == self._context_address:
                lane = self._lanes.get(LEGACY) if stream <= LEGACY_STREAM else self._eager_lane(stream)
                if lane and lane.active and not (lane.faults and lane.faults.words[0]):
                    tenancy = lane.tenancy
                    with tenancy.lock:
                        if tenancy.is_current and bucket in lane.bases:
                            try:
                                return self._launch(lane, bucket, words)
                            finally:
                                if stream > LEGACY_STREAM:
                                    tenancy.end_call()
        self.run(BoundCall(bucket, words), stream, admit)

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
            _raise(self.take_fault(stream))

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
                    _raise(self.take_fault(stream) or self._faults.take())

    def take_fault(self, stream: int) -> str:
        with self._context, self._lock:
            return self._lanes.take_fault(identity_of(stream))

    def run_staged(
        self,
        bucket: int,
        dims: Words,
        send: Callable[[Staging], None],
        receive: Callable[[Staging], None],
        admit: Admit,
    ) -> None:
        """A call on the host's bytes. Each has a Staging to itself, so that threads' copies overlap."""
        with self._context, self._borrow_staging(bucket, admit) as staging:
            send(staging)
            stream = int(staging.stream.handle)
            self.call(bucket, dims + staging.addresses, stream, admit)
            receive(staging)
            if self._faults:
                with self._lock:
                    if self._closed:  # which dropped the lane, and any fault in it
                        admit()
                    _raise(self.take_fault(stream))

    def wait(self, stream: int) -> None:
        with self._context:
            synchronize(stream)

    def warm(self, buckets: Sequence[int], stream: int, admit: Admit) -> None:
        with self._context, self._lock:
            admit()
            self._warm(buckets, stream)

    def warm_staged(self, buckets: Sequence[int], dims: Mapping[str, int], admit: Admit) -> None:
        """Builds the graph of a staged call at `dims`. A dim that is left out has its bucket's size."""
        with self._context, self._borrow_staging(max(buckets), admit) as staging, self._lock:
            admit()
            lane = self._warm(buckets, int(staging.stream.handle))
            for index in () if self._has_movers else buckets:
                staging.arrange(own := self.program.buckets[index].dims)
                self._build_graph(lane, index, (*{**own, **dims}.values(), *staging.addresses))

    def load(self, sources: Sources) -> None:
        """The first weights and state, before any other thread has the engine."""
        with self._context:
            if self._state.bytes:
                self._state.zero(self._own_stream.handle)
                self._own_stream.synchronize()  # a caller's graph waits for no event of ours
            if sources or not self.program.slots:  # folds of constants alone wait for no refit
                self._packer.load(sources, self._addresses, self._own_stream.handle)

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
            return self._workspaces.is_captured()

    @contextmanager
    def refitting(self) -> Iterator[Callable[[Sources, int], Callable[[], None]]]:
        """Gives what prepares to write weights in a stream, and returns the write. Only that changes any.

        No call starts until the block has ended.
        """
        with self._context, self._lock:
            yield self._prepare_refit

    @contextmanager
    def reading(self) -> Iterator[WeightReader]:
        """Gives what reads a weight's rows. No refit starts until the block has ended."""
        with self._context, self._lock:
            yield self._read

    def memory(self) -> Memory:
        with self._context, self._lock:
            if self._closed:
                return Memory(0, 0, 0)
            plans, scratch = self._workspaces.bytes()
            plans += self.staging_bytes
            weights = self.program.weight_bytes + self._packer.table_bytes
            return Memory(weights, plans, scratch, self._state.tensor_bytes)

    @property
    def staging_bytes(self) -> int:
        return sum(staging.device.bytes for staging in self._stagings)

    def close(self) -> None:
        """Waits for its own work alone: a wait for the whole device would break another thread's capture."""
        with self._context, self._lock:
            self._closed = True
            # A fault has ended all work, and whoever waits for that work is told of it.
            with suppress(KimeError):
                self._refitted.synchronize()
            for lane in self._lanes.values():
                with suppress(KimeError):
                    lane.tenancy.mark().synchronize()
            self._lanes.clear()
            self.routes.drop_rebinders()
            self._own_stream.close()
            self._workspaces.close(self._free_what_graphs_use)
            # A call in another thread still owns its staging, which is freed when that call ends.
            self._stagings.clear()
            self._idle_stagings = []

    def _eager_lane(self, stream: int) -> Lane | None:
        """A stream that is being captured has none, and may not be asked for its id."""
        handle, answer, place = ctypes.c_void_p(stream), self._answer, self._answer_place
        answer.value = 0
        if self._driver.cuStreamIsCapturing(handle, place) or answer.value:
            return None
        return None if self._driver.cuStreamGetId(handle, place) else self._lanes.get(answer.value)

    def _run(self, work: BoundCall, stream: int) -> None:
        room = self._room(work.bucket, sum(round_up(each.bytes, ALIGNMENT) for each in work.copies))
        if is_capturing(stream):
            with self._workspaces.capturing(stream, room) as start:
                bases = start, start + room.scratch_start, self._addresses.get(wire.FAULT, 0)
                with self._dense_words(work, start + room.copies_start, stream) as words:
                    enqueue_call(*self.routes.launchers(work.bucket, words, bases), stream)
            return
        if fault := self._lanes.take_fault(identity_of(stream)):
            raise InputError(f"in an earlier call on this stream, {fault}; this call has not run")
        with self._seated(stream, {work.bucket: room}) as lane:
            if not lane.active:
                self._refitted.hold(stream)
                if self._state.bytes:
                    self._follow_calls(stream)
                lane.active = True
            with self._dense_words(work, lane.arena.address + room.copies_start, stream) as words:
                self._launch(lane, work.bucket, words)

    def _launch(self, lane: Lane, bucket: int, words: Words) -> None:
        """In a lane that is active, and whose arena is its own and large enough."""
        tenancy = lane.tenancy
        if graph := lane.graphs.get(words) or self._bind(lane, bucket, words):
            if status := graph.replay(tenancy.handle):
                raise failure(status)
        else:
            with self._context:
                self._enqueue(bucket, words, lane.bases[bucket], tenancy.stream, tenancy.is_legacy)

    def _bind(self, lane: Lane, bucket: int, words: Words) -> Chain | None:
        """A graph for a call that has none of its own yet, if any can serve it."""
        if self._has_movers:
            return (lane.fixed.get(bucket) or self._build_fixed(lane, bucket)).bound(words)
        if lane.is_worth_a_graph(words):
            return self._build_graph(lane, bucket, words)
        rebinder = self.routes.rebinder(bucket, words)
        return rebinder.bound(words, lane.bases[bucket], lane) if rebinder else None

    def _enqueue(self, bucket: int, words: Words, bases: Bases, stream: int, overlap: bool) -> None:
        launchers, addresses = self.routes.launchers(bucket, words, bases)
        for launch in launchers:
            if isinstance(launch, Launcher) and not overlap:
                launch.without_overlap(addresses, stream)
            else:
                launch(addresses, stream)

    @contextmanager
    def _dense_words(self, work: BoundCall, start: int, stream: int) -> Iterator[Words]:
        """Around a call's launches. Gives its words, with dense copies at `start` in place of some views."""
        words = list(work.words)
        for copy in work.copies:
            words[copy.place], start = start, start + round_up(copy.bytes, ALIGNMENT)

        def enqueue(outputs: bool) -> None:
            for copy in work.copies:
                if copy.is_output == outputs:
                    enqueue_copy(self._context, copy, work.words[copy.place], words[copy.place], stream)

        enqueue(outputs=False)
        yield tuple(words)
        enqueue(outputs=True)

    def _room(self, bucket: int, copies: int = 0) -> Room:
        return Room(
            self.program.buckets[bucket].arena_bytes, self.program.buckets[bucket].scratch_bytes, copies
        )

    @contextmanager
    def _seated(self, stream: int, rooms: Mapping[int, Room]) -> Iterator[Lane]:
        """Gives the stream's lane, and keeps for it an arena that has room for these buckets."""
        identity = identity_of(stream)
        lane = self._lanes.get(identity) or self._lanes.take_spare()
        arena = self._arena_for(identity, lane, any(room.bytes for room in rooms.values()))
        for room in sorted(rooms.values(), key=lambda room: -room.bytes):
            self._workspaces.reserve(arena, room)
        with arena.lock:
            tenancy = arena.take(stream, identity)
            if not lane:
                lane = Lane(arena, tenancy, FaultRecord() if self._faults else None)
            elif lane.arena is not arena:
                lane.move_to(arena)
            lane.tenancy, self._lanes[identity] = tenancy, lane
            faults = lane.faults.address if lane.faults else 0
            for bucket, room in rooms.items():
                start = arena.address if room.bytes else 0
                lane.bases.setdefault(bucket, (start, start + room.scratch_start, faults))
            try:
                yield lane
            finally:
                tenancy.end_call()

    def _arena_for(self, identity: int, lane: Lane | None, needed: bool) -> Arena:
        present = lane.arena if lane and lane.arena in self._workspaces.eager else None
        if self._state.bytes and self._workspaces.eager:  # all calls run in order, so one arena serves them
            return self._arenas()[0]
        if needed or present:
            return self._workspaces.pool.choose(identity, present)
        # An empty one of its own, so that it waits for no other stream.
        return lane.arena if lane else Arena(self._context)

    def _follow_calls(self, stream: int) -> None:
        """Orders a stream after all calls so far. The caller must order later ones after that stream."""
        active = [lane for lane in self._lanes.values() if lane.active]
        for lane in active:
            lane.tenancy.mark().hold(stream)
        for lane in active:
            lane.active = False

    def _warm(self, buckets: Sequence[int], stream: int) -> Lane:
        with self._seated(stream, {index: self._room(index) for index in buckets}) as lane:
            lane.is_claimed = lane.tenancy.is_claimed = True
        for index in buckets:
            if not self._has_movers:
                self.routes.rebinder(index, ())
            elif index not in lane.fixed:
                self._build_fixed(lane, index)
        return lane

    def _build_fixed(self, lane: Lane, bucket: int) -> FixedGraph:
        with self._context:
            lane.fixed[bucket] = graph = self.routes.fixed_graph(bucket, lane.bases[bucket])
        return graph

    def _build_graph(self, lane: Lane, bucket: int, words: Words) -> Chain:
        with self._context:
            lane.remember(
                words, graph := build_chain(*self.routes.launchers(bucket, words, lane.bases[bucket]))
            )
        return graph

    def _prepare_refit(self, sources: Sources, stream: int) -> Callable[[], None]:
        reserved = self._packer.reserve(sources, self._addresses, stream)
        write = partial(self._packer.write, reserved, self._addresses, stream)
        return partial(self._between_calls, write, stream)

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
        with self._staging_turns:
            with self._lock:
                admit()
                idle = self._idle_stagings
                if not idle:
                    self._stagings.append(Staging(self._tensors, mirrored=not self._has_movers))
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
        self._packer.close()
        self._state.close()
        self._code.close()
        if self._faults:
            self._faults.close()

    def _arenas(self) -> list[Arena]:
        return list(self._workspaces.eager)

    @property
    def _scratch(self) -> SimpleNamespace:
        """Where the largest scratch of its first lane lies."""
        bases = next((lane.bases for lane in self._lanes.values()), {})
        spans = [(self.program.buckets[index].scratch_bytes, bases[index][1]) for index in bases]
        size, address = max(spans, default=(0, 0))
        return SimpleNamespace(address=address, bytes=size)


def _raise(fault: str) -> None:
    if fault:
        raise InputError(fault)
